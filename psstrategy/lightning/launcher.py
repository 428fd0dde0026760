"""Shows the strategy `ckpt_path` before Lightning's first collective, which needs the job."""

import inspect
from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.states import TrainerFn


class InProcessLauncher(_Launcher):
    """Starts no process: `psstrategy run` does that."""

    def __init__(self, prepare_fit: Callable[[str | None, bool | None], None]) -> None:
        self._prepare_fit = prepare_fit

    @property
    def is_interactive_compatible(self) -> bool:
        return True

    def launch(self, function: Callable, *args: Any, **kwargs: Any) -> Any:
        trainer: Trainer = kwargs.pop("trainer")
        if trainer.state.fn == TrainerFn.FITTING:
            arguments = inspect.signature(function).bind(*args, **kwargs).arguments
            # It resolves "last", and a path that was assigned to `trainer.ckpt_path`.
            path = trainer._checkpoint_connector._select_ckpt_path(
                TrainerFn.FITTING,
                arguments.get("ckpt_path"),
                model_provided=True,
                model_connected=trainer.lightning_module is not None,
            )
            self._prepare_fit(str(path) if path else None, arguments.get("weights_only"))
        return function(*args, **kwargs)

    def kill(self, signum: Any) -> None:
        """Lightning calls this at SIGTERM, for child processes."""
