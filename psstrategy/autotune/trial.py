"""The request for one trial, and its result."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, Self

from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.goodput import Observation

# Costs within this factor of each other may be equal apart from measurement noise.
COST_NOISE_MARGIN = 1.15

# passed: the model meets the quality target. worse: it does not.
# behind: stopped after its cost was measured, because that is not the lowest.
# pruned: stopped before its cost was measured, because that cannot be the lowest.
TrialState = Literal["passed", "behind", "pruned", "worse", "failed", "timed out"]


@dataclass(frozen=True)
class TrialRequest:
    config: TrialConfig
    timeout_seconds: float
    target: QualityTarget | None = None
    """None for the baseline, which defines the target."""
    best_cost: float = math.inf
    """The lowest cost so far. A trial with a higher cost stops without a final quality check."""
    min_samples_to_target: float | None = None
    """A lower bound on the samples needed to reach the target. None disables pruning."""


@dataclass(frozen=True)
class Trial:
    config: TrialConfig
    state: TrialState
    cause: str = ""
    cost: float | None = None
    """Seconds to the target, per sample or per step, depending on the metric."""
    throughput: float | None = None
    latency: float | None = None
    sample_count: float = 0.0
    samples_to_target: float | None = None
    """An extrapolation if the target was not reached."""
    loss: float | None = None
    logged_metrics: Mapping[str, float] = field(default_factory=dict)
    observation: Observation | None = None
    """The input of `JobTimeModel`, corrected to equally fast workers."""
    straggler_slowdown: float = 1.0
    """The factor by which the slowest worker lengthens a step, in a mode that waits for it."""
    wall_seconds: float = 0.0
    directory: str = ""
    target: QualityTarget | None = None
    """Set only for the baseline, as is `script_profile`."""
    script_profile: ScriptProfile | None = None

    @property
    def is_ranked(self) -> bool:
        return self.state in ("passed", "behind")

    @property
    def ranking_cost(self) -> float:
        return self.cost if self.is_ranked and self.cost is not None else math.inf

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            config=TrialConfig.from_record(record["setting"]),
            state=record["state"],
            cause=record["cause"],
            cost=record["cost"],
            throughput=record["throughput"],
            latency=record["latency"],
            sample_count=record["samples"],
            samples_to_target=record["need"],
            loss=record["loss"],
            logged_metrics=record["logged"],
            observation=record["observation"] and Observation(**record["observation"]),
            straggler_slowdown=record["drag"],
            wall_seconds=record["wall_seconds"],
            directory=record["folder"],
            target=record["goal"] and QualityTarget.from_record(record["goal"]),
            script_profile=record["script"] and ScriptProfile.from_record(record["script"]),
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "setting": self.config.to_record(),
            "state": self.state,
            "cause": self.cause,
            "cost": self.cost,
            "throughput": self.throughput,
            "latency": self.latency,
            "samples": self.sample_count,
            "need": self.samples_to_target,
            "loss": self.loss,
            "logged": dict(self.logged_metrics),
            # The field names of `Observation` are public keywords, so they are stable.
            "observation": self.observation and asdict(self.observation),
            "drag": self.straggler_slowdown,
            "wall_seconds": self.wall_seconds,
            "folder": self.directory,
            "goal": self.target and self.target.to_record(),
            "script": self.script_profile and self.script_profile.to_record(),
        }
