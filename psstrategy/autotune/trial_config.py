"""One point of the search space."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from psstrategy.launch.reporting.formatting import format_count
from psstrategy.strategy import Strategy

STRATEGY_SECTIONS = (
    "program_config",
    "build_strategy",
    "trainer_runtime_config",
    "server_runtime_config",
)
PARAMETER_KEY_PER_MODE = {"half-async": "max_staleness", "geo": "update_frequency"}


@dataclass(frozen=True)
class TrialConfig:
    """A field that is None keeps the value that the command or the script sets."""

    strategy: str | None = None
    """In the syntax of `--strategy`, such as "geo:50"."""
    worker_count: int = 1
    server_count: int = 1
    batch_size: int | None = None
    wire_dtype: str | None = None
    extra_values_json: str = "{}"
    """The other keys of the strategy or the script, as JSON so that any value is hashable."""

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        return cls(
            strategy=record["strategy"],
            worker_count=record["workers"],
            server_count=record["servers"],
            batch_size=record["batch_size"],
            wire_dtype=record["wire_dtype"],
            extra_values_json=record["extras"],
        )

    def to_record(self) -> dict[str, Any]:
        return {
            "strategy": self.strategy,
            "workers": self.worker_count,
            "servers": self.server_count,
            "batch_size": self.batch_size,
            "wire_dtype": self.wire_dtype,
            "extras": self.extra_values_json,
        }

    @property
    def mode(self) -> str:
        return (self.strategy or "sync").partition(":")[0]

    @property
    def mode_parameter(self) -> int | None:
        """The staleness bound of half-async, or the update frequency of geo."""
        text = (self.strategy or "").partition(":")[2]
        return int(text) if text.isdecimal() else None

    @property
    def extra_values(self) -> dict[str, Any]:
        return json.loads(self.extra_values_json)

    @property
    def waits_for_stragglers(self) -> bool:
        has_staleness_bound = self.mode == "half-async" and self.mode_parameter is not None
        return self.worker_count > 1 and (self.mode == "sync" or has_staleness_bound)

    def to_config_values(self) -> dict[str, Any]:
        """Return the values under the keys of a config file."""
        values = {
            "mode": self.strategy and self.mode,
            "workers": self.worker_count,
            "servers": self.server_count,
            "batch_size": self.batch_size,
            "train_batch_size": self.batch_size and self.batch_size * self.worker_count,
            "wire_dtype": self.wire_dtype,
        }
        values = {key: value for key, value in values.items() if value is not None}
        if self.mode in PARAMETER_KEY_PER_MODE:
            values[PARAMETER_KEY_PER_MODE[self.mode]] = self.mode_parameter
        return values | self.extra_values

    def make_strategy(self, script_strategy: Mapping[str, Any]) -> Strategy:
        """Return `script_strategy`, a result of `Strategy.to_dict`, with these values applied."""
        document = copy.deepcopy(dict(script_strategy))
        for key in PARAMETER_KEY_PER_MODE.values():
            document.pop(key, None)
        for key, value in self.to_config_values().items():
            section, _, name = key.partition(".")
            if key in ("mode", *PARAMETER_KEY_PER_MODE.values()):
                document[key] = value
            elif key == "wire_dtype":
                document.setdefault("build_strategy", {})[key] = value
            elif section in STRATEGY_SECTIONS:
                document.setdefault(section, {})[name] = value
        if self.mode == "geo":
            document.get("program_config", {}).pop("geo_sgd_need_push_nums", None)
        return Strategy.from_dict(document)

    def __str__(self) -> str:
        labels = [
            self.strategy,
            format_count(self.worker_count, "worker"),
            format_count(self.server_count, "server"),
            f"batch {self.batch_size}" if self.batch_size else None,
            self.wire_dtype if self.wire_dtype != "float32" else None,
            *(f"{key}={json.dumps(value)}" for key, value in self.extra_values.items()),
        ]
        return ", ".join(filter(None, labels))


def format_strategy(strategy: Strategy) -> str:
    """Return the mode and its parameter in the syntax of `--strategy`."""
    mode = strategy.mode.value
    if mode not in PARAMETER_KEY_PER_MODE:
        return mode
    return f"{mode}:{getattr(strategy, PARAMETER_KEY_PER_MODE[mode])}".lower()
