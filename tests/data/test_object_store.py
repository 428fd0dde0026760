import itertools

import numpy as np
import pytest

import psstrategy as ps
from tests.data.support import LocalLoop, get_ids, read_table, write_parquet
from tests.support import s3_server

PATTERN = f"s3://{s3_server.BUCKET}/clicks/day=*/*.parquet"
LARGE_ROW_COUNT = 150_000


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    directory = tmp_path_factory.mktemp("objects")
    noise = np.random.default_rng(0).random(LARGE_ROW_COUNT)
    large = write_parquet(directory / "large", range(LARGE_ROW_COUNT), 60_000, x=noise)
    small = write_parquet(directory / "small", [LARGE_ROW_COUNT], x=[0.5])
    objects = {
        "clicks/day=1/a.parquet": large.read_bytes(),
        "clicks/day=1/_SUCCESS": b"",
        "clicks/day=2/": b"",
        "clicks/day=2/a.parquet": small.read_bytes(),
        "clicks/day=2/.b.parquet": b"partial",
        "clicks/other/a.parquet": b"not selected",
        "text/a.csv": b"id\n1\n2\n",
    }
    with s3_server.serve_s3() as proxy:
        for key, content in objects.items():
            headers = {"Content-Type": "application/octet-stream"}
            assert proxy.forward_request("PUT", f"/bucket/{key}", content, headers)[0] == 200
        yield proxy


@pytest.fixture
def proxy(bucket):
    bucket.reset()
    return bucket


@pytest.mark.parametrize("fault", [None, s3_server.UNAVAILABLE, s3_server.TRUNCATE_RESPONSE])
def test_glob_is_read_completely_despite_transient_errors(proxy, fault):
    faults = itertools.cycle([fault, None, None])
    proxy.select_fault = lambda request: next(faults)
    batches = LocalLoop(ps.data.ParquetSource(PATTERN), 4096, 2).train_rounds()
    assert sorted(get_ids(batches[0] + batches[1])) == list(range(LARGE_ROW_COUNT + 1))
    assert batches[0][0].column_names == ["id", "x", "day"]


def test_csv_directory_is_read(proxy):
    assert read_table(ps.data.CsvSource("s3://bucket/text"))["id"].to_pylist() == [1, 2]


def test_listing_reads_no_object(proxy):
    assert len(ps.data.ParquetSource(PATTERN).list_files()) == 2
    assert [request.key for request in proxy.requests] == [""]


@pytest.mark.parametrize(
    ("key", "message"), [("", "cannot list"), ("clicks/day=2/a.parquet", "day=2")]
)
def test_permanent_error_is_named(proxy, key, message):
    proxy.select_fault = lambda request: s3_server.ACCESS_DENIED if request.key == key else None
    with pytest.raises(OSError, match=message):
        read_table(ps.data.ParquetSource(PATTERN))
