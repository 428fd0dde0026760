"""A PyTorch `DataLoader` whose sampler is `job.batches`.

With `num_workers`, a `DataLoader` takes indices long before the script trains them, and tells its
sampler nothing more. So the order is inverted: the loop advances when the script asks the loader's
iterator for a batch, and it gives the iterator the indices that it has leased for later. That needs
three private methods of the iterator, which tests/worker/loops/test_read_ahead.py checks.
"""

import inspect
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

_ITERATOR_METHOD_NAMES = ("__init__", "_reset", "_next_index")

READ_AHEAD_ADVICE = (
    "iterate job.batches in the training loop, or pass it directly to a DataLoader as "
    "batch_sampler; job.read_batches reads ahead with loader_workers"
)


class LoaderCall(NamedTuple):
    iterator: Any
    is_setup: bool
    """The iterator is starting a pass, as opposed to requesting indices."""

    @property
    def reads_ahead(self) -> bool:
        return self.iterator._num_workers > 0


def find_loader_call() -> LoaderCall | None:
    """Return the innermost call of a `DataLoader`'s iterator on this thread's stack."""
    if (module := sys.modules.get("torch.utils.data.dataloader")) is None:
        return None
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        name = frame.f_code.co_name
        if name in _ITERATOR_METHOD_NAMES and isinstance(
            iterator := frame.f_locals.get("self"), module._BaseDataLoaderIter
        ):
            return LoaderCall(iterator, is_setup=name != "_next_index")
    return None


class ReadAheadSampler:
    """The sampler iterator of one pass. It has indices only while it is submitting them.

    `list_upcoming(count)` returns up to `count` of the objects that `batches` will yield next.
    """

    def __init__(
        self, iterator: Any, batches: Iterator[Any], list_upcoming: Callable[[int], list[Any]]
    ) -> None:
        # Without a cycle, a `break` frees the iterator, which ends the loop and the processes.
        self._get_iterator = weakref.ref(iterator)
        self._batches, self._list_upcoming = batches, list_upcoming
        self._offered_batch: Any | None = None
        self._submitted_batches: deque[Any] = deque()
        iterator._next_data = self._load_next_batch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        batch, self._offered_batch = self._offered_batch, None
        if batch is None:
            raise StopIteration
        return batch

    def _load_next_batch(self) -> Any:
        iterator, submitted_batches = self._get_iterator(), self._submitted_batches
        assert iterator is not None
        if not getattr(iterator, "_in_order", True):
            raise ValueError("a DataLoader over job.batches needs in_order=True")
        receive_data = type(iterator)._next_data
        batch = next(self._batches, None)
        while submitted_batches and submitted_batches[0] is not batch:  # A fault made them stale.
            submitted_batches.popleft()
            receive_data(iterator)
        if batch is None:
            return receive_data(iterator)  # Ends its processes, and raises StopIteration.
        if not submitted_batches:
            self._submit_batch(iterator, batch)
        self._submit_upcoming(iterator, current_count=1)
        submitted_batches.popleft()
        data = receive_data(iterator)
        self._submit_upcoming(iterator, current_count=0)
        return data

    def _submit_upcoming(self, iterator: Any, current_count: int) -> None:
        """`current_count` is 1 if the submitted batches include the current one."""
        max_count = iterator._prefetch_factor * iterator._num_workers
        upcoming_batches = self._list_upcoming(max_count)[: max_count - current_count]
        for batch in upcoming_batches[len(self._submitted_batches) - current_count :]:
            self._submit_batch(iterator, batch)

    def _submit_batch(self, iterator: Any, batch: Any) -> None:
        self._offered_batch = batch
        iterator._try_put_index()
        if self._offered_batch is not None:
            raise ValueError(f"the DataLoader's sampler wraps job.batches: {READ_AHEAD_ADVICE}")
        self._submitted_batches.append(batch)
