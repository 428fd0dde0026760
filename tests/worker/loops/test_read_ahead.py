"""A `DataLoader` may read `job.batches` ahead of the pushes. Any other read-ahead raises."""

import contextlib
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import psstrategy as ps
from tests.cluster import Cluster, train
from tests.worker.loops.samples import Once, SampleCounter, run_with_replacements


@pytest.fixture
def create_loader():
    data = pytest.importorskip("torch.utils.data")

    def create(batches, **options):
        options = {"num_workers": 2, "collate_fn": np.array} | options
        return data.DataLoader(np.arange(1000), batch_sampler=batches, **options)

    return create


@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"persistent_workers": True}])
def test_each_pass_over_a_loader_is_a_loop(create_loader, options):
    with ps.connect() as job:
        expected = [batch.tolist() for batch in job.batches(23, 4, epochs=2)]
        loader, batches = create_loader(job.batches(23, 4), **options), []
        for _ in range(2):
            for batch in loader:
                assert batch.tolist() == job.batch.tolist()
                batches.append(batch.tolist())
            assert job.batch is None
    assert batches == expected


def test_loader_has_its_full_read_ahead_and_a_break_ends_the_loop(create_loader):
    with ps.connect() as job:
        iterator = iter(create_loader(job.batches(1000, 4), prefetch_factor=3))
        for _ in range(5):
            next(iterator)
        assert iterator._send_idx == 5 + 2 * 3
        del iterator
        assert job.batch is None


@pytest.mark.parametrize(
    ("fault_name", "fault_index"), [("worker", 5), ("server", 5), ("server", 24)]
)
def test_loader_trains_each_sample_once_after_a_fault(
    create_loader, fault_name, fault_index, tmp_path
):
    def script(job):
        samples = SampleCounter(job)
        for index, batch in enumerate(create_loader(job.batches(100, 4))):
            save(job, index == 2)
            fault(job, index == fault_index)
            samples.train(batch)
        return samples.get_histogram(100)

    save = Once(ps.Job.save)
    fault = Once() if fault_name == "worker" else Once(lambda _: cluster.restart(0))
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster:
        assert run_with_replacements(cluster, script) == [{1: 100}]


@pytest.mark.parametrize("window", [1, 3])
def test_sync_result_does_not_depend_on_the_loader(create_loader, window):
    def script(job):
        weight, gradient = job.dense("w", 0.0, ps.optim.SGD(lr=0.1)), 0.0
        for index, batch in enumerate(wrap(job.batches(41, 4, epochs=3)), 1):
            gradient += weight.pull() - batch.mean()
            if index % window == 0:
                job.push({weight: gradient})
                gradient = 0.0
        return weight.pull()

    results = []
    for wrap in (iter, create_loader):  # noqa: B007
        results.append(train(script, workers=2))
    assert results[0] == results[1]


def test_loader_that_cannot_be_followed_is_rejected(create_loader):
    with ps.connect() as job:
        with pytest.raises(ValueError, match="pass it directly to a DataLoader"):
            next(iter(create_loader(batch for batch in job.batches(100, 4))))
        with pytest.raises(ValueError, match="in_order=True"):
            next(iter(create_loader(job.batches(100, 4), in_order=False)))


def read_on_a_thread(batches):
    with ThreadPoolExecutor(1) as pool:
        while chunk := pool.submit(lambda: [*zip(range(3), batches, strict=False)]).result():
            yield from (batch for _, batch in chunk)


def buffer_batches(batches):
    buffer = deque()
    for batch in batches:
        buffer.append(batch)
        if len(buffer) > 2:
            yield buffer.popleft()
    yield from buffer


@pytest.mark.parametrize("read_ahead", [list, read_on_a_thread, buffer_batches])
@pytest.mark.parametrize("allows_repeats", [False, True])
def test_other_read_ahead_raises_unless_repeats_are_allowed(read_ahead, allows_repeats):
    expected_error = pytest.raises(ValueError, match=r"ahead of the pushes.*job\.allow_repeats")
    with contextlib.nullcontext() if allows_repeats else expected_error, ps.connect() as job:
        samples = SampleCounter(job)
        if allows_repeats:
            job.allow_repeats()
        for batch in read_ahead(job.batches(40, 4)):
            samples.train(batch)
        assert samples.get_histogram(40) == {1: 40}


def test_pushes_may_follow_an_evaluation_loop_or_an_incomplete_window():
    with ps.connect() as job:
        for window in (4, 100):
            for index, _ in enumerate(job.batches(10, 1), 1):
                if index % window == 0:
                    job.push({})
            job.push({})
        assert job.step == 4
