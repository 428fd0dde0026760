"""Validates the arguments of `job.read_batches`, and starts a training loop or an evaluation."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from psstrategy.consistency.splits.spec import PassId, SourceSpec
from psstrategy.data.catalog import SourceCatalog
from psstrategy.data.loaders.pool import LoaderPool, serialize_transform
from psstrategy.data.pipeline import Transform
from psstrategy.data.source import DataSource
from psstrategy.validation import validate_integer
from psstrategy.worker.config import read_batch_size_override
from psstrategy.worker.loops.epoch_loop import EpochLoop
from psstrategy.worker.loops.runner import LoopRunner
from psstrategy.worker.session.heartbeat_builder import HeartbeatBuilder
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.sources.evaluator import Evaluator
from psstrategy.worker.sources.pass_counter import PassCounter
from psstrategy.worker.sources.split_batches import SplitBatchSource

_MAX_COUNT = 2**31 - 1
_MAX_LOADER_COUNT = 256


class SourceReader:
    """Owns the loader processes, which outlive loops because they are slow to start.

    In a loader process, an instance of a type in `substitutes` is replaced by that value.
    """

    def __init__(
        self,
        manager: SessionManager,
        loop_runner: LoopRunner,
        epoch_loop: EpochLoop,
        evaluator: Evaluator,
        heartbeat_builder: HeartbeatBuilder,
        substitutes: Mapping[type, Any],
    ) -> None:
        self._manager, self._loop_runner, self._evaluator = manager, loop_runner, evaluator
        self._heartbeat_builder, self._substitutes = heartbeat_builder, substitutes
        self._epoch_loop, self._pass_counter = epoch_loop, PassCounter()
        self._pool_per_process_count: dict[int, LoaderPool] = {}

    def read_batches(
        self,
        source: DataSource,
        batch_size: int,
        epochs: int,
        shuffle: bool,
        seed: int,
        function: Callable[[Any], Any] | None,
        loader_count: int,
        is_training: bool,
    ) -> Iterator[Any]:
        catalog = SourceCatalog(source)
        batch_size = validate_integer("job.read_batches: batch_size", batch_size, 1, _MAX_COUNT)
        pass_count = validate_integer("job.read_batches: epochs", epochs, 0, _MAX_COUNT)
        seed = validate_integer("job.read_batches: seed", seed, -(2**63), 2**64 - 1) % 2**64
        transform = self._prepare_transform(function, seed, loader_count)
        if not pass_count:
            return iter(())
        entries = catalog.list_entries()
        spec = SourceSpec(entries, PassId(), pass_count, bool(shuffle), seed, catalog.follow)
        if not is_training:
            return self._evaluator.iter_batches(catalog, spec, batch_size, transform)
        return self._iter_training_batches(catalog, spec, batch_size, transform)

    def close(self) -> None:
        for pool in self._pool_per_process_count.values():
            pool.close()

    def _iter_training_batches(
        self, catalog: SourceCatalog, spec: SourceSpec, batch_size: int, transform: Transform
    ) -> Iterator[Any]:
        phase, epoch = self._epoch_loop.get_phase_and_epoch()
        first_pass = self._pass_counter.reserve_passes(phase, epoch, spec.entries, spec.pass_count)
        spec = spec._replace(first_pass=first_pass)
        batch_size = read_batch_size_override() or batch_size
        self._heartbeat_builder.record_batch_size(batch_size)
        source = SplitBatchSource(catalog, spec, batch_size, transform, self._manager.get_session)
        yield from self._loop_runner.iter_batches(source)

    def _prepare_transform(
        self, function: Callable[[Any], Any] | None, seed: int, loader_count: int
    ) -> Transform:
        label = "job.read_batches: loader_workers"
        loader_count = validate_integer(label, loader_count, 0, _MAX_LOADER_COUNT)
        if function is not None and not callable(function):
            raise TypeError(f"job.read_batches: transform must be callable, not {function!r:.80}")
        if function is None or not loader_count:
            return Transform(function, seed)
        pickled_function = serialize_transform(function, self._substitutes)
        if loader_count not in self._pool_per_process_count:
            self._pool_per_process_count[loader_count] = LoaderPool(loader_count)
        pool = self._pool_per_process_count[loader_count]
        return Transform(function, seed, pool, pickled_function)
