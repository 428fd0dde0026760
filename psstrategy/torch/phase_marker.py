"""Tells a job's step timer where data loading ends: at the model's first forward pass."""

from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from psstrategy.worker import Job


class PhaseMarker:
    """A forward pre-hook that is registered only between a step and the next forward pass.

    Otherwise it would stay in copies and scripted forms of the trained model.
    """

    def __init__(self, job: Job, model: torch.nn.Module, has_embeddings: bool) -> None:
        self._job, self._model, self._has_embeddings = job, model, has_embeddings
        self._handle: RemovableHandle | None = None

    def __call__(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.remove_hook()
            self._job.begin_phase("compute")

    def __reduce__(self) -> Any:
        return _IgnoredHook, ()

    def finish_step(self) -> None:
        if self._has_embeddings:  # The hook of their lookup batcher ends the phase.
            self._job.begin_phase("data")
        # If the hook did not run, as in a compiled model, nothing could end a data phase.
        elif self._handle is None and not isinstance(self._model, torch.jit.ScriptModule):
            self._handle = self._model.register_forward_pre_hook(self)
            self._job.begin_phase("data")

    def remove_hook(self) -> None:
        if self._handle:
            self._handle.remove()
            self._handle = None


class _IgnoredHook:
    """Replaces the marker in a copied or pickled model."""

    def __call__(self, *_: Any) -> None:
        pass
