"""The properties of the training script that the baseline trial reveals."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class ScriptProfile:
    strategy: Mapping[str, Any]
    """The result of `Strategy.to_dict`."""
    batch_size: int | None
    uses_job_batches: bool
    reports_loss: bool

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            strategy=record["strategy"],
            batch_size=record["batch_size"],
            uses_job_batches=record["uses_batches"],
            reports_loss=record["has_loss"],
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "strategy": dict(self.strategy),
            "batch_size": self.batch_size,
            "uses_batches": self.uses_job_batches,
            "has_loss": self.reports_loss,
        }
