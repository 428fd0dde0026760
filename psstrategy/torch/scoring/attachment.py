"""`attach_reader`: a model whose weights follow a reader, and change only between calls."""

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from psstrategy.errors import MismatchError
from psstrategy.torch.embedding.initial_rows import InitialRows
from psstrategy.torch.embedding.row_sources import LocalRows, RowSource
from psstrategy.torch.inference import Model, load_dense_tables
from psstrategy.torch.model_tensors import ModelTensors

if TYPE_CHECKING:
    from psstrategy.serving import ModelVersion, Reader

_MIN_WAIT_SECONDS, _MAX_WAIT_SECONDS = 0.25, 30.0
_WAIT_INTERVAL_FACTOR = 4

_ATTACHMENTS: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[_Attachment]]" = (
    weakref.WeakKeyDictionary()
)


def attach_reader(
    model: Model, reader: "Reader", *, prefix: str = "", strict: bool = True
) -> Model:
    """Make each call of `model` use the reader's latest version, and return it in eval mode.

    The model is frozen. Threads may call it at once. `prefix` and `strict` are `load_export`'s.
    """
    previous_attachment = _find_attachment(model)
    attachment = _Attachment(model, reader, prefix, strict)
    if previous_attachment:
        previous_attachment.remove_hooks()
    _ATTACHMENTS[model] = weakref.ref(attachment)
    return model.requires_grad_(False).eval()


@contextlib.contextmanager
def pin_version(model: torch.nn.Module) -> Iterator["ModelVersion"]:
    """Use one version for all of this thread's calls of `model` and of its submodules."""
    if (attachment := _find_attachment(model)) is None:
        raise ValueError("pin_version: pass a model for which attach_reader was called")
    try:
        yield attachment.begin_call()
    finally:
        attachment.end_call()


def pin_version_if_attached(model: torch.nn.Module) -> contextlib.AbstractContextManager[object]:
    return pin_version(model) if _find_attachment(model) else contextlib.nullcontext()


def _find_attachment(model: torch.nn.Module) -> "_Attachment | None":
    reference = _ATTACHMENTS.get(model)
    return reference() if reference else None


class _VersionRows(RowSource):
    def __init__(self, version: "ModelVersion", name: str, padding_id: int | None) -> None:
        spec = version.get_sparse_spec(name)
        self.initial_rows = InitialRows.from_initializer(spec.dim, spec.resolve_initializer())
        self._version_reference, self._name = weakref.ref(version), name
        self._zero_ids = np.empty(0, np.int64)
        if padding_id is not None:  # In training, a padding id without a stored row reads as zeros.
            ids = np.array([padding_id], np.int64)
            if np.array_equal(version.lookup(name, ids), self.initial_rows.generate_rows(ids)):
                self._zero_ids = ids

    @property
    def _version(self) -> "ModelVersion":
        if (version := self._version_reference()) is None:
            raise RuntimeError(
                f"the reader has refreshed since the model's last call: to read table "
                f"{self._name!r} outside a call, use `with psstrategy.torch.pin_version(model):`"
            )
        return version

    def count_rows(self) -> int:
        return len(self._version.list_ids(self._name))

    def take_snapshot(self) -> LocalRows:
        ids = np.union1d(self._version.list_ids(self._name), self._zero_ids)
        return LocalRows(ids, self.read_rows(ids), self.initial_rows)

    def read_rows(self, ids: np.ndarray) -> np.ndarray:
        rows = self._version.lookup(self._name, ids)
        for zero_id in self._zero_ids:
            rows[ids == zero_id] = 0
        return rows


class _CallHook:
    """A copy of the model has its own weights, so the copy of a hook does nothing."""

    def __init__(self, callback: Callable[[], object] | None = None) -> None:
        self._callback = callback

    def __call__(self, *_: Any) -> None:
        if self._callback:
            self._callback()

    def __reduce__(self) -> Any:
        return _CallHook, ()


class _Attachment:
    """Dense values are copied into the parameters, so a switch waits until no call is running."""

    def __init__(self, model: torch.nn.Module, reader: "Reader", prefix: str, strict: bool) -> None:
        self._tensors, self._reader = ModelTensors(model, prefix), reader
        self._prefix, self._strict = prefix, strict
        self._switch_lock, self._idle_condition = threading.Lock(), threading.Condition()
        self._depth_per_thread: dict[int, int] = {}
        """How deeply the module calls of each running thread are nested."""
        self._used_version: ModelVersion | None = None
        """Only while a call runs: a version that is kept grows with every refresh."""
        self._loaded_version: Callable[[], ModelVersion | None] = lambda: None
        self._wait_seconds, self._next_wait_time = _MIN_WAIT_SECONDS, 0.0
        self._load_version(reader.get_version())
        # Any submodule can be the outermost call, as in `model.item_tower(ids)`.
        begin_hook, end_hook = _CallHook(self.begin_call), _CallHook(self.end_call)
        self._hook_handles = [
            handle
            for module in model.modules()
            if next(module.parameters(), None) is not None
            or next(module.buffers(), None) is not None
            for handle in (
                module.register_forward_pre_hook(begin_hook, prepend=True),
                module.register_forward_hook(end_hook, always_call=True),
            )
        ]

    def begin_call(self) -> "ModelVersion":
        """Call `end_call` even if this raises."""
        thread_id = threading.get_ident()
        if (version := self._used_version) and thread_id in self._depth_per_thread:
            self._depth_per_thread[thread_id] += 1
            return version
        with self._switch_lock:
            latest = self._reader.get_version()
            with self._idle_condition:
                version = self._used_version
                if version is None or (latest is not version and self._wait_until_idle()):
                    self._used_version = version = self._load_version(latest)
                self._depth_per_thread[thread_id] = 1
            return version

    def end_call(self) -> None:
        thread_id = threading.get_ident()
        if self._depth_per_thread.get(thread_id, 0) > 1:
            self._depth_per_thread[thread_id] -= 1
            return
        with self._idle_condition:
            self._depth_per_thread.pop(thread_id, None)
            if not self._depth_per_thread:
                self._used_version = None
                self._idle_condition.notify_all()

    def _wait_until_idle(self) -> bool:
        """This has a timeout, because a running call may itself wait for the calling thread."""
        if time.monotonic() < self._next_wait_time:
            return False
        if self._idle_condition.wait_for(lambda: not self._depth_per_thread, self._wait_seconds):
            return True
        self._wait_seconds = min(2 * self._wait_seconds, _MAX_WAIT_SECONDS)
        self._next_wait_time = time.monotonic() + _WAIT_INTERVAL_FACTOR * self._wait_seconds
        return False

    def remove_hooks(self) -> None:
        for handle in self._hook_handles:
            handle.remove()

    def _load_version(self, version: "ModelVersion") -> "ModelVersion":
        """The model changes only after everything that can fail."""
        if version is self._loaded_version():
            return version
        embeddings, source_name = self._tensors.embeddings, version.checkpoint_name
        if attached := [
            name for name in embeddings if embeddings[name].weight.table.attached_source
        ]:
            raise MismatchError(
                f"attach_reader: {attached[0]!r} is being trained; pass a new instance of the model"
            )
        sources = {
            name: _VersionRows(version, name, embedding.padding_idx)
            for name, embedding in embeddings.items()
            if name in version.sparse_specs
        }
        load_dense_tables(
            self._tensors,
            version.dense,
            version.sparse_specs,
            source_name,
            self._prefix,
            self._strict,
        )
        for name, source in sources.items():
            embeddings[name].weight.table.replace_source(source)
        self._loaded_version = weakref.ref(version)
        self._wait_seconds, self._next_wait_time = _MIN_WAIT_SECONDS, 0.0
        return version
