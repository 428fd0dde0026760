import gzip
import json
import random

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.consistency.splits.position import SourcePosition
from psstrategy.data.batching.blocks import compute_permutation
from tests.data.support import LocalLoop, RangeSource, get_ids, write_parquet_files

KINDS = ("parquet", "csv", "gzip", "custom")


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("psstrategy.data.segment._MAX_BLOCK_ROW_BITS", 4)
    monkeypatch.setattr("psstrategy.data.csv.source.SEGMENT_BYTES", 100)


def make_source(kind, directory, row_counts):
    if kind == "custom":
        return RangeSource(row_counts)
    if kind == "parquet":
        write_parquet_files(directory, row_counts, row_group_size=37)
        return ps.data.ParquetSource(directory)
    for index, (start, stop) in RangeSource(row_counts).splits:
        content = "".join(["id,text\n", *(f'{i},"a\n,b"\n' for i in range(start, stop))]).encode()
        if kind == "gzip":
            (directory / f"{index}.csv.gz").write_bytes(gzip.compress(content))
        else:
            (directory / f"{index}.csv").write_bytes(content)
    return ps.data.CsvSource(directory)


def restore(position):
    return SourcePosition.from_record(json.loads(json.dumps(position.to_record())))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_each_row_is_trained_once_across_resumes_with_other_settings(
    kind, seed, tmp_path, small_blocks
):
    rng = random.Random(seed)
    row_counts = [rng.choice([0, 1, 16, 32, 45, 300]) for _ in range(rng.randint(1, 7))]
    source, position, ids = make_source(kind, tmp_path, row_counts), SourcePosition(), []
    for max_round_count in (1, 2, 3, 5, 10**9):
        settings = {"pass_count": 2, "shuffle": rng.random() < 0.7, "seed": rng.randrange(2)}
        loop = LocalLoop(source, rng.randint(1, 20), rng.randint(1, 4), position, **settings)
        ids += [
            value for batches in loop.train_rounds(max_round_count) for value in get_ids(batches)
        ]
        position = restore(position)
    assert sorted(ids) == sorted(2 * list(range(sum(row_counts))))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("round_count", [1, 7, 16, 23])
def test_resumed_loop_continues_with_the_same_batches(kind, round_count, tmp_path, small_blocks):
    source = make_source(kind, tmp_path, [3, 0, 200, 16, 5, 41, 32, 2, 2, 60, 9, 30])
    expected = LocalLoop(source, 10, 2, pass_count=2).train_rounds()
    loop = LocalLoop(source, 10, 2, pass_count=2)
    before = loop.train_rounds(round_count)
    after = LocalLoop(source, 10, 2, restore(loop.position), pass_count=2).train_rounds()
    assert [before[rank] + after[rank] for rank in range(2)] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_batches_are_full_across_small_files(kind, tmp_path):
    source = make_source(kind, tmp_path, [3, 0, 1, 7] * 20)
    for batches in LocalLoop(source, 25, 2).train_rounds():
        assert {len(batch) for batch in batches[:-1]} == {25}


@pytest.mark.parametrize("kind", KINDS)
def test_unshuffled_rows_keep_their_order(kind, tmp_path, small_blocks):
    source = make_source(kind, tmp_path, [50, 0, 3] * 4)
    (batches,) = LocalLoop(source, 8, shuffle=False).train_rounds()
    assert get_ids(batches) == list(range(212))


@pytest.mark.parametrize("kind", KINDS)
def test_shuffle_mixes_files_and_rows_differently_in_each_pass(kind, tmp_path):
    source = make_source(kind, tmp_path, [100] * 8)
    (batches,) = LocalLoop(source, 20, pass_count=2).train_rounds()
    assert np.median([len({value // 100 for value in get_ids([batch])}) for batch in batches]) == 4
    first, second = get_ids(batches[:40]), get_ids(batches[40:])
    assert sorted(first) == sorted(second) == list(range(800))
    assert first != second
    assert np.mean(np.diff(first) == 1) < 0.1


@pytest.mark.parametrize(("kind", "row_count"), [("parquet", 30), ("parquet", 900), ("csv", 900)])
def test_one_file_keeps_every_worker_busy(kind, row_count, tmp_path):
    batches = LocalLoop(make_source(kind, tmp_path, [row_count]), 10, 3).train_rounds()
    assert [len(get_ids(part)) for part in batches] == pytest.approx([row_count / 3] * 3, abs=1)


def test_resume_reads_no_trained_split_and_starts_at_the_untrained_row():
    source = RangeSource([20, 20, 20])
    loop = LocalLoop(source, 10, shuffle=False)
    loop.train_rounds(3)
    source.calls.clear()
    LocalLoop(source, 10, position=loop.position, shuffle=False).train_rounds()
    assert source.calls == [(1, 10), (2, 0)]


def test_wide_rows_are_shuffled_in_smaller_blocks():
    class WideSource:
        read_count = 0

        def list_splits(self):
            return [0]

        def read_split(self, split, start_row):
            for index in range(start_row, 100):
                self.read_count += 1
                yield {"id": [index], "image": np.zeros((1, 1 << 20), np.uint8)}

    source = WideSource()
    loop = LocalLoop(source, 2)
    first_ids = get_ids(loop.train_rounds(1)[0])
    assert source.read_count <= 8
    rest = get_ids(LocalLoop(source, 2, position=restore(loop.position)).train_rounds()[0])
    assert sorted(first_ids + rest) == list(range(100))


def test_returned_ranges_are_exactly_the_rows_that_are_in_no_batch(tmp_path, small_blocks):
    loop = LocalLoop(make_source("parquet", tmp_path, [100] * 9), 10)
    first_batches = [loop.train_batch(0) for _ in range(7)]
    loop.ledger.return_ranges(0, loop.batchers[0].pop_remaining_ranges())
    assert sorted(get_ids(first_batches + loop.train_rounds()[0])) == list(range(900))


def test_row_order_never_changes_because_checkpoints_refer_to_it():
    assert compute_permutation(10, 1, 2).tolist() == [0, 8, 2, 3, 6, 4, 1, 5, 9, 7]
    (batches,) = LocalLoop(RangeSource([4, 5]), 9).train_rounds()
    assert get_ids(batches) == [0, 2, 3, 1, 7, 8, 5, 6, 4]
