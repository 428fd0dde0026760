"""The parameters of one launch, and the directory through which its processes communicate."""

import json
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Task:
    directory: str
    workload_names: list[str]
    worker_count: int
    window_seconds: float
    warmup_seconds: float
    options: dict[str, str]
    launch_time: float

    def get_path(self, name: str) -> Path:
        return Path(self.directory) / name

    def save(self) -> None:
        self.get_path("task.json").write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, directory: str) -> Self:
        return cls(**json.loads((Path(directory) / "task.json").read_text()))

    def publish_value(self, name: str, value: Any) -> None:
        """Write `value` atomically. The peers' environments cannot import psstrategy for this."""
        temporary_path = self.get_path(f"{name}.tmp")
        temporary_path.write_text(json.dumps(value))
        temporary_path.rename(self.get_path(name))

    def wait_for_value(self, name: str) -> Any:
        """Return a published value. The launch's timeout ends a wait that cannot succeed."""
        while not self.get_path(name).exists():
            time.sleep(0.002)
        return json.loads(self.get_path(name).read_text())


class WorkerGroup:
    """An all-gather through files, independent of the system under test."""

    def __init__(self, task: Task, rank: int) -> None:
        self._task, self._rank, self._call_count = task, rank, 0

    def all_gather(self, value: Any = None) -> list[Any]:
        self._call_count += 1
        prefix = f"gather-{self._call_count}"
        self._task.publish_value(f"{prefix}-{self._rank}", value)
        ranks = range(self._task.worker_count)
        return [self._task.wait_for_value(f"{prefix}-{rank}") for rank in ranks]
