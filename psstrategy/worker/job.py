"""The `Job`: the API of a training script. It validates arguments and delegates."""

import atexit
import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace, TracebackType
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.checkpoint.layout import validate_tag
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.consistency.worker_state import WorkerState
from psstrategy.optim import Optimizer
from psstrategy.strategy import Strategy
from psstrategy.tables import DenseSpec, Initializer, SparseSpec
from psstrategy.validation import validate_integer
from psstrategy.worker import validation
from psstrategy.worker.call_guard import CallGuard
from psstrategy.worker.client.push_options import PushOptions
from psstrategy.worker.collectives import CollectiveClient
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.config import WorkerConfig
from psstrategy.worker.loops.batch_iterator import BatchIterator
from psstrategy.worker.loops.batch_loop import BatchLoop
from psstrategy.worker.loops.epoch_loop import EpochLoop
from psstrategy.worker.loops.index_batches import IndexBatchSource
from psstrategy.worker.loops.runner import EMPTY_LOOP_NOTE, LoopRunner
from psstrategy.worker.probe import JobProbe
from psstrategy.worker.protocol_hooks import ProtocolHook
from psstrategy.worker.rows.redo_log import RowWriteLog
from psstrategy.worker.rows.row_access import RowAccess
from psstrategy.worker.session import shutdown
from psstrategy.worker.session.factory import SessionFactory
from psstrategy.worker.session.heartbeat_builder import HeartbeatBuilder
from psstrategy.worker.session.manager import PushOutcome, SessionManager
from psstrategy.worker.session.session import SessionContext
from psstrategy.worker.session.snapshots import SnapshotRecorder
from psstrategy.worker.session.table_registry import TableRegistry
from psstrategy.worker.step_client import StepClient
from psstrategy.worker.step_timer import StepTimer
from psstrategy.worker.table_handles import DenseTable, InitialRows, SparseTable, Table
from psstrategy.worker.table_reader import TableReader
from psstrategy.worker.tracked_state import Stateful, StateTracker

if TYPE_CHECKING:
    from psstrategy.data import DataSource
    from psstrategy.worker.sources.reader import SourceReader


class Job:
    """A worker's connection to a job, which `psstrategy.connect` creates.

    Leaving its `with` block, or calling `close`, applies any queued pushes and lets the other
    workers continue without this one. Threads may share a job: their calls are serialized.
    """

    def __init__(
        self,
        config: WorkerConfig,
        strategy: Strategy,
        wait_for_servers: bool = True,
        resources: contextlib.ExitStack | None = None,
    ) -> None:
        self.rank, self.strategy = config.rank, strategy
        self._settings = settings = strategy.resolve()
        self._policy, self._shard_count = (
            get_mode_policy(settings.mode),
            len(config.server_addresses),
        )
        self._resources = resources or contextlib.ExitStack()
        self._state = state = WorkerState(self._policy.uses_rounds)
        self._timer, self._tracker = timer, tracker = StepTimer(), StateTracker()
        self._snapshots = snapshots = SnapshotRecorder(tracker, state)
        self._tables = tables = TableRegistry(config.rank, settings.print_log)
        self._heartbeat_builder = HeartbeatBuilder(timer, snapshots, settings.accumulation_steps)
        hooks: list[ProtocolHook] = []
        dense_cache = DenseCache()
        context = SessionContext(
            settings, dense_cache, self._heartbeat_builder, hooks, tables.get_table
        )
        factory = SessionFactory(config, strategy, context, wait_for_servers)
        write_log = RowWriteLog()
        self._manager = manager = SessionManager(
            factory,
            state,
            tables,
            tracker,
            snapshots,
            timer,
            settings.rpc_timeout_seconds,
            write_log,
        )
        self._guard = guard = CallGuard()
        self._reader = TableReader(guard, manager, tables, dense_cache, timer)
        self._row_access = RowAccess(guard, manager, state, write_log, self._policy)
        loop = BatchLoop(manager, state, tracker, snapshots, timer, self._policy.uses_rounds)
        self._loop_runner = LoopRunner(guard, loop, state)
        self._epoch_loop = EpochLoop(guard, manager, state, self._loop_runner)
        self._collectives = CollectiveClient(manager, state, snapshots, self._policy)
        self._requested_exit: SystemExit | None = None
        """An exit handler cannot see it, and would take the script for finished."""
        self.step_client = StepClient(guard, manager, state, self._reader, timer, self._push_step)
        self.probe = JobProbe(guard, manager, hooks)
        atexit.register(self.close_at_exit)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error and self._follows_empty_loop(error):
            error.add_note(EMPTY_LOOP_NOTE)
        self._close_after(error)

    @property
    def num_workers(self) -> int:
        return self._manager.worker_count

    @property
    def step(self) -> int:
        """The number of optimizer steps so far, per worker. Schedules are functions of it."""
        return self._state.worker_step

    @property
    def progress(self) -> float:
        """The latest batch's position in its loop, or in all of `iter_epochs`, from 0 to 1."""
        return self._loop_runner.progress

    @property
    def has_checkpoints(self) -> bool:
        """Whether the servers have a checkpoint directory."""
        return self._manager.is_recoverable

    @property
    def batch(self) -> np.ndarray | None:
        """The batch that the running `batches` loop yielded last."""
        return self._loop_runner.current_batch

    @property
    def is_batch_stale(self) -> bool:
        """Whether the job has rolled back during `batch`, so that its pushes are dropped."""
        return self._state.is_stale

    @property
    def upcoming_batch(self) -> np.ndarray | None:
        """The batch that the running `batches` loop will probably yield next, for `prefetch`."""
        return self._loop_runner.peek_next_batch()

    def dense(self, name: str, initial: ArrayLike, optimizer: Optimizer) -> DenseTable:
        """Declare a dense table. It gets one worker's `initial`: in sync, the lowest rank's."""
        values = validation.to_float32(name, "the initial value", initial)
        spec = DenseSpec(name, values.shape, validation.get_optimizer_layout(name, optimizer))
        if not np.isfinite(values).all():
            raise ValueError(f"table {name!r}: the initial value has a NaN or infinite element")
        table = DenseTable(self._reader, spec, optimizer)
        self._guard.run_call(self._manager.declare_table, table, values)
        return table

    def sparse(
        self,
        name: str,
        dim: int,
        optimizer: Optimizer,
        init_std: float = 0.01,
        seed: int = 0,
        *,
        admit_after: int = 1,
        max_age: int | None = None,
        max_rows: int | None = None,
        initializer: Initializer | None = None,
        initial_rows: InitialRows | None = None,
    ) -> SparseTable:
        """Declare a table with a row for every int64 id, initialized from (seed, name, id).

        Initial values are normal with `init_std`, unless `initializer` gives their distribution.
        An id gets a stored row once it has been pushed `admit_after` times. A row is evicted after
        `max_age` updates of the table without a push to it, and the oldest beyond `max_rows`.

        If the table is new, one worker calls `initial_rows` and stores the `(ids, values)` chunks
        that it yields, before any worker can use the table. A rollback may call it again.
        """
        layout = validation.get_optimizer_layout(name, optimizer)
        spec = SparseSpec(
            name, dim, layout, init_std, seed, admit_after, max_age, max_rows, initializer
        )
        table = SparseTable(
            self._reader, self._row_access, spec, optimizer, self._shard_count, initial_rows
        )
        self._guard.run_call(self._manager.declare_table, table, None)
        return table

    def pull(
        self,
        tables: Mapping[Any, ArrayLike | None] | Iterable[DenseTable],
        out: Mapping[Any, np.ndarray] | None = None,
    ) -> dict[Table, np.ndarray]:
        """Pull `{sparse: ids, dense: None}`, or a list of dense tables, in one round trip."""
        ids_per_table = tables if isinstance(tables, Mapping) else dict.fromkeys(tables)
        return self._reader.pull_tables(ids_per_table, out)

    def prefetch(self, ids_per_table: Mapping[SparseTable, ArrayLike]) -> None:
        """Announce the rows that will be pulled after the next push, to save their round trip."""
        self._reader.prefetch_rows(ids_per_table)

    def push(
        self, gradients: Mapping[Any, Any], loss: float | None = None, weight: float | None = None
    ) -> None:
        """Update all tables in `gradients` atomically. They are of the batch's mean loss.

        Sync weights the workers by `weight`: by default the samples since the last push, else 1.
        """
        self._guard.run_call(self._push_step, gradients, loss, weight)

    def batches(
        self,
        n: int,
        batch_size: int,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        *,
        max_batch_size: int | None = None,
        max_atomic_batch_size: int | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield this worker's part of `range(n)` in each epoch, as non-empty index arrays.

        Each sample is trained once per epoch, also if processes fail. When the loop ends, every
        worker's pushes are applied and pulls return the final values.

        In sync, a worker's step may grow to `max_batch_size` samples while that trains faster, with
        scaled learning rates. Above `max_atomic_batch_size`, a step accumulates several batches.
        """
        self._guard.check_usable()
        spec = validation.build_loop_spec(n, epochs, shuffle, seed)
        batch_size, limits = validation.resolve_batch_sizes(
            batch_size, max_batch_size, max_atomic_batch_size, self._settings
        )
        if not spec.total_sample_count:
            return iter(())

        def create_source(pass_index: int) -> IndexBatchSource:
            epoch = self._state.running_epoch
            first_epoch = (epoch.epoch if epoch else pass_index) * spec.epochs
            timer, builder, get_table = self._timer, self._heartbeat_builder, self._tables.get_table
            return IndexBatchSource(
                spec, first_epoch, batch_size, limits, timer, builder, get_table
            )

        return BatchIterator(self._loop_runner, create_source)

    def iter_epochs(self, count: int) -> Iterator[int]:
        """Yield epoch numbers below `count`, starting at the job's unfinished epoch.

        The live workers start each epoch together. Loops inside it shuffle differently each epoch.
        """
        self._guard.check_usable()
        count = validate_integer("job.iter_epochs: count", count, 0, 2**62)
        return self._epoch_loop.iter_epochs(count) if count else iter(())

    def allow_repeats(self) -> None:
        """Continue after a fault even if samples are then repeated or skipped, instead of raising.

        It is for a loader whose position cannot be tracked. Call it before the first push or loop.
        """
        self._manager.loader.allows_repeats = True

    def read_batches(
        self,
        source: "DataSource",
        batch_size: int,
        epochs: int = 1,
        shuffle: bool = True,
        seed: int = 0,
        *,
        transform: Callable[[Any], Any] | None = None,
        loader_workers: int = 0,
        training: bool = True,
    ) -> Iterator[Any]:
        """Yield this worker's rows of `source` as Arrow record batches, or `transform` of them.

        Each row is trained once per epoch, also if processes fail. `transform` runs ahead of
        training in `loader_workers` processes, or with 0 in this one.

        With `training=False`, each row goes to one of the workers that make this call, and no
        position is saved.
        """
        self._guard.check_usable()
        return self._source_reader.read_batches(
            source, batch_size, epochs, shuffle, seed, transform, loader_workers, training
        )

    def flush(self) -> None:
        """Wait until this worker's pushes are applied."""
        self._guard.run_call(self._manager.flush_and_report_state)

    def barrier(self) -> None:
        """Flush, and wait for all live workers. Pulls then show every push made before it."""
        self._guard.run_call(self._manager.wait_at_barrier)

    def all_reduce(self, array: Any, op: str = "sum") -> Any:
        """Return the "sum", "mean", "min" or "max" of the live workers' arrays, elementwise.

        `array` is a number, an array or a tensor. In a sum, a plain 0 combines with any shape.
        """
        return self._guard.run_call(self._collectives.reduce_array, array, op)

    def all_gather(self, array: Any) -> list[Any]:
        """Return the live workers' arrays in rank order. Their shapes and dtypes may differ."""
        return self._guard.run_call(self._collectives.gather_arrays, array)

    def save(self, tag: str | None = None) -> str:
        """Flush, wait until a checkpoint of the whole job is published, and return its path.

        A tagged checkpoint is never pruned, and replaces the last one of that tag at the same path.
        """
        tag = "" if tag is None else validate_tag(tag)
        return self._guard.run_call(self._manager.save_checkpoint, tag)

    def track(self, name: str, obj: Stateful, *, is_position: bool | None = None) -> None:
        """Save, restore and roll back `obj` with the job. Its state is read before every step.

        With `is_position`, `obj` determines this rank's next batch for pushes outside loops. That
        is the default for an iterable such as a data loader.
        """
        self._guard.run_call(self._tracker.add_object, name, obj, is_position)

    def on_refresh(self, callback: Callable[[], None]) -> None:
        """Call `callback` whenever tables may have changed other than by this worker's own push.

        That is at the start and end of a loop, after a barrier or a rollback, and after a sync
        round in which this worker had no batch. It is for code that caches pulled values.
        """
        self._manager.add_refresh_callback(callback)

    def log(self, **metrics: float) -> None:
        """Record custom metrics, such as `auc=0.92`, for the run's report."""
        self._guard.check_usable()
        value_per_name = {
            name: validation.to_float(f"job.log: {name}", value) for name, value in metrics.items()
        }
        if not (self._state.is_replaying or self._collectives.has_outdated_result):
            self._heartbeat_builder.record_metrics(self._manager.global_step, value_per_name)

    def begin_phase(self, phase: Literal["data", "compute"]) -> None:
        """Count the time from now on as `phase`, in the summary and in `psstrategy advise`.

        Without this, data loading lasts from a push to the next pull, and compute from there on.
        """
        if phase not in ("data", "compute"):
            raise ValueError(f"job.begin_phase: phase must be 'data' or 'compute', not {phase!r}")
        self._timer.begin_phase(is_compute=phase == "compute")

    def request_stop(self, reason: BaseException) -> bool:
        """Make the running loop raise `reason` after its current batch.

        Returns False if no loop is running, or if a stop was already requested.
        """
        if isinstance(reason, SystemExit):
            self._requested_exit = reason
        return self._loop_runner.request_stop(reason)

    def close(self) -> None:
        self._close_after(None)

    def close_at_exit(self) -> None:
        """Close as a `with` block around the whole script would."""
        script_error = shutdown.get_uncaught_error() or self._requested_exit
        if not self._guard.is_closed and self._follows_empty_loop(script_error):
            print(EMPTY_LOOP_NOTE, file=sys.stderr)
        with shutdown.exit_on_error():
            self._close_after(script_error)

    def _follows_empty_loop(self, script_error: BaseException | None) -> bool:
        return isinstance(script_error, Exception) and self._loop_runner.was_last_loop_empty

    @functools.cached_property
    def _source_reader(self) -> "SourceReader":
        from psstrategy.worker.sources.evaluator import Evaluator
        from psstrategy.worker.sources.reader import SourceReader

        evaluator = Evaluator(self._guard, self._manager, self._state, self._snapshots, self._timer)
        # A transform may refer to the job, which cannot be sent to a loader process.
        substitutes = {type(self): SimpleNamespace(rank=self.rank)}
        reader = SourceReader(
            self._manager,
            self._loop_runner,
            self._epoch_loop,
            evaluator,
            self._heartbeat_builder,
            substitutes,
        )
        self._resources.callback(reader.close)
        return reader

    def _push_step(
        self,
        gradients: Mapping[Any, Any],
        loss: Any,
        weight: Any,
        options: PushOptions | None = None,
    ) -> PushOutcome:
        self._timer.begin_call(is_push=True)
        self._tables.validate_table_keys(gradients)
        weight = None if weight is None else validation.validate_weight(weight)
        loss = math.nan if loss is None else validation.to_float("job.push: loss", loss)
        state, loader = self._state, self._manager.loader
        if (
            not state.loop or state.push_pattern.held_batch_count > 1
        ) and not loader.allows_repeats:
            self._loop_runner.check_read_ahead()
        if not state.loop:
            self._heartbeat_builder.record_batch_size(0)
            if self._manager.should_drain and loader.can_drain(state.next_loop_id):
                raise shutdown.WorkerDrained(0)
        return self._manager.push(gradients, loss, weight, options)

    def _close_after(self, script_error: BaseException | None) -> None:
        guard = self._guard
        if guard.is_closed:
            return
        is_usable = not guard.unusable_reason
        with guard.lock, self._resources, contextlib.closing(self._manager):
            guard.close()
            atexit.unregister(self.close_at_exit)
            if is_usable:
                shutdown.leave_job(self._manager, self._snapshots, self._policy, script_error)
