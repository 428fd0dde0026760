"""The iterator that `job.batches` returns."""

from collections.abc import Callable, Generator, Iterator
from typing import Any, Self

import numpy as np

from psstrategy.worker.loops.data_loader import ReadAheadSampler, find_loader_call
from psstrategy.worker.loops.index_batches import IndexBatchSource
from psstrategy.worker.loops.runner import LoopRunner


class BatchIterator:
    """One loop. As a `DataLoader`'s sampler, it is a new loop in each pass over that loader.

    `create_source` gets the number of earlier passes.
    """

    def __init__(
        self, runner: LoopRunner, create_source: Callable[[int], IndexBatchSource]
    ) -> None:
        self._runner, self._passes = runner, _PassFactory(runner, create_source)
        self._batches = self._passes.iter_pass()

    def __iter__(self) -> Self | Iterator[np.ndarray]:
        if (call := find_loader_call()) is None or not call.is_setup:
            return self
        batches = self._passes.iter_pass()
        if not call.reads_ahead:
            return batches
        return ReadAheadSampler(call.iterator, batches, self._passes.list_upcoming)

    def __next__(self) -> np.ndarray:
        return next(self._batches)

    def __length_hint__(self) -> Any:
        """`list` and its like call this before they take every batch."""
        self._runner.record_collection()
        return NotImplemented

    def close(self) -> None:
        self._batches.close()


class _PassFactory:
    """Apart from the iterator, since a cycle would keep a loop running after its `break`."""

    def __init__(
        self, runner: LoopRunner, create_source: Callable[[int], IndexBatchSource]
    ) -> None:
        self._runner, self._create_source = runner, create_source
        self._source: IndexBatchSource | None = None
        self._pass_count = 0

    def iter_pass(self) -> Generator[np.ndarray, None, None]:
        self._source = source = self._create_source(self._pass_count)
        self._pass_count += 1
        yield from self._runner.iter_batches(source)

    def list_upcoming(self, count: int) -> list[np.ndarray]:
        return self._source.list_upcoming(count) if self._source else []
