"""The results of a comparison."""

import json
import math
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any


class VerdictStatus(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNKNOWN = "unknown"

    @classmethod
    def from_passed(cls, passed: Any) -> "VerdictStatus":
        return cls.PASS if passed else cls.FAIL


@dataclass
class Verdict:
    """The result of one check. It is true only for PASS. The field names are JSON keys."""

    name: str
    status: VerdictStatus
    message: str
    base: float | None = None
    test: float | None = None
    error: float | None = None  # The relative error that is compared with `limit`.
    limit: float | None = None
    noise: float | None = None
    worst_error: float | None = None
    worst_step: int | None = None
    worst_rank: int | None = None
    notes: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.status is VerdictStatus.PASS

    def __str__(self) -> str:
        prefix = f"{self.name:<7}{self.status.upper():<8}"
        return prefix + f"\n{' ' * len(prefix)}".join([self.message, *self.notes])

    def to_dict(self) -> dict[str, Any]:
        """Return JSON-serializable data, with None for each non-finite number."""
        values = asdict(self)
        non_finite_keys = [
            key
            for key, value in values.items()
            if isinstance(value, float) and not math.isfinite(value)
        ]
        return values | dict.fromkeys(non_finite_keys) | {"passed": bool(self)}


@dataclass
class TargetArrival:
    """The training time and sample count at which a run reached the target loss."""

    seconds: float
    samples: int


@dataclass
class TimeToTarget:
    """When each run's smoothed loss first reached `loss`, or None if it never did."""

    loss: float
    base: TargetArrival | None
    test: TargetArrival | None

    def __str__(self) -> str:
        base, test = (
            f"{arrival.seconds:,.2f} s ({arrival.samples:,} samples)" if arrival else "never"
            for arrival in (self.base, self.test)
        )
        return f"Time to a loss of {self.loss:.4g}: test {test}, base {base}"


@dataclass
class Comparison:
    """The verdicts of all checks. It is true only if every check passed."""

    loss: Verdict
    perf: Verdict
    memory: Verdict
    differences: dict[str, tuple[Any, Any]]  # Setting: (base, test).
    time_to_target: TimeToTarget | None
    metrics: dict[str, Verdict]  # By the name given to `job.log`.

    @property
    def verdicts(self) -> tuple[Verdict, ...]:
        return self.loss, self.perf, self.memory, *self.metrics.values()

    @property
    def status(self) -> VerdictStatus:
        statuses = {verdict.status for verdict in self.verdicts}
        return next(
            status
            for status in (VerdictStatus.FAIL, VerdictStatus.UNKNOWN, VerdictStatus.PASS)
            if status in statuses
        )

    def __bool__(self) -> bool:
        return self.status is VerdictStatus.PASS

    def __str__(self) -> str:
        lines = [str(verdict) for verdict in self.verdicts]
        if self.time_to_target:
            lines.append(str(self.time_to_target))
        if self.differences:
            lines.append("Changed settings (base -> test):")
        for key, values in self.differences.items():
            base, test = (json.dumps(value, ensure_ascii=False) for value in values)
            lines.append(f"  {key}: {base} -> {test}")
        return "\n".join(lines)

    def to_dict(self) -> dict[str, Any]:
        target = self.time_to_target
        return {
            "status": self.status,
            "passed": bool(self),
            "loss": self.loss.to_dict(),
            "perf": self.perf.to_dict(),
            "memory": self.memory.to_dict(),
            "metrics": {name: verdict.to_dict() for name, verdict in self.metrics.items()},
            "differences": {
                key: {"base": base, "test": test} for key, (base, test) in self.differences.items()
            },
            "time_to_target": asdict(target) if target else None,
        }
