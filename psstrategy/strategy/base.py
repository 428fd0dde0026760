"""A strategy: a mode, and the configs that it owns and whose mode keys it overrides."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from psstrategy.strategy import files
from psstrategy.strategy.base_config import Config
from psstrategy.strategy.configs import (
    BuildStrategy,
    DebugOptions,
    DistributeTranspilerConfig,
    RoundRobin,
    ServerRuntimeConfig,
)
from psstrategy.strategy.settings import Mode, Settings
from psstrategy.strategy.trainer_config import MERGE_COUNT, QUEUE_SIZE, TrainerRuntimeConfig
from psstrategy.strategy.validators import suggest_name

# Each section's key in files. With a leading underscore it is the attribute of its config.
_CONFIG_CLASSES: dict[str, type[Config]] = {
    "program_config": DistributeTranspilerConfig,
    "build_strategy": BuildStrategy,
    "trainer_runtime_config": TrainerRuntimeConfig,
    "server_runtime_config": ServerRuntimeConfig,
    "debug_opt": DebugOptions,
}


class Strategy:
    """Base of the four strategies, which `StrategyFactory` and `Strategy.load` create.

    A getter returns the live config. A setter takes a config, which replaces the old one, or a
    dict of the keys to change; then the mode's overrides are reapplied. A setter that raises
    changes nothing.
    """

    mode: ClassVar[Mode]
    # The keyword arguments of the mode's constructor, each also a property.
    _parameter_names: ClassVar[tuple[str, ...]] = ()

    _program_config: DistributeTranspilerConfig
    _build_strategy: BuildStrategy
    _trainer_runtime_config: TrainerRuntimeConfig
    _server_runtime_config: ServerRuntimeConfig
    _debug_opt: DebugOptions

    def __init__(self) -> None:
        if not hasattr(self, "mode"):
            raise TypeError("a Strategy needs a mode: create one with StrategyFactory")
        for section, config_class in _CONFIG_CLASSES.items():
            self._adopt_config(section, config_class())
        for section in _CONFIG_CLASSES:
            self._get_config(section).update(self._get_mode_overrides(section))

    def get_program_config(self) -> DistributeTranspilerConfig:
        return self._program_config

    def set_program_config(self, config: DistributeTranspilerConfig | Mapping[str, Any]) -> None:
        self._set_section("program_config", config)

    def get_build_strategy(self) -> BuildStrategy:
        return self._build_strategy

    def set_build_strategy(self, config: BuildStrategy | Mapping[str, Any]) -> None:
        self._set_section("build_strategy", config)

    def get_trainer_runtime_config(self) -> TrainerRuntimeConfig:
        return self._trainer_runtime_config

    def set_trainer_runtime_config(self, config: TrainerRuntimeConfig | Mapping[str, Any]) -> None:
        self._set_section("trainer_runtime_config", config)

    def get_server_runtime_config(self) -> ServerRuntimeConfig:
        return self._server_runtime_config

    def set_server_runtime_config(self, config: ServerRuntimeConfig | Mapping[str, Any]) -> None:
        self._set_section("server_runtime_config", config)

    def get_debug_opt(self) -> dict[str, Any]:
        """Return a copy of the four debug options."""
        return self._debug_opt.to_dict()

    def set_debug_opt(self, opt_info: Mapping[str, Any]) -> None:
        self._set_section("debug_opt", opt_info)

    def _get_config(self, section: str) -> Config:
        return getattr(self, f"_{section}")

    def _adopt_config(self, section: str, config: Config) -> None:
        # Two strategies that shared a config would overwrite each other's mode fields.
        if config._owner is not None and config._owner is not self:
            config = config.copy()
        config._owner = self
        setattr(self, f"_{section}", config)

    def _get_mode_overrides(self, section: str) -> dict[str, Any]:
        """Return the keys of `section` that the mode determines, with their values."""
        if section == "build_strategy":
            return {"async_mode": True}
        if section != "program_config":
            return {}
        return {
            "sync_mode": False,
            "runtime_split_send_recv": True,
            "half_async": self.mode in (Mode.SYNC, Mode.HALF_ASYNC),
            "completely_not_async": self.mode is Mode.SYNC,
            "geo_sgd_mode": self.mode is Mode.GEO,
        }

    def _validate_config(self, config: Config) -> None:
        """Raise if the mode cannot run with `config`."""

    def _set_section(self, section: str, config: Any) -> None:
        config_class = _CONFIG_CLASSES[section]
        overrides = {name: self._get_mode_overrides(name) for name in _CONFIG_CLASSES}
        if isinstance(config, config_class):
            self._validate_config(config)
            self._adopt_config(section, config)
        elif isinstance(config, Mapping):
            candidate = self._get_config(section).copy()
            candidate.update(config)
            self._validate_config(candidate)
            for name, value in overrides[section].items():
                if config.get(name, value) != value:
                    warnings.warn(f"In {self.mode} mode {name} is fixed at {value}", stacklevel=3)
            self._get_config(section).update(config)
        else:
            raise TypeError(
                f"{section} only accepts input type: dict or {config_class.__name__}, "
                f"not {type(config).__name__}"
            )
        for name, values in overrides.items():
            self._get_config(name).update(values)

    def resolve(self) -> Settings:
        """Return the effective settings of a job. Reads the environment variable CPU_NUM."""
        program, build = self._program_config, self._build_strategy
        trainer, server = self._trainer_runtime_config, self._server_runtime_config
        # An attribute may have been assigned since the last setter call.
        self._validate_config(program)
        flags = trainer.runtime_configs | trainer.get_communicator_flags()
        return Settings(
            mode=self.mode,
            max_staleness=getattr(self, "max_staleness", None),
            geo_steps=program.geo_sgd_need_push_nums,
            slice_var_up=program.slice_var_up,
            split_method=(program.split_method or RoundRobin).__name__,
            min_block_size=program.min_block_size,
            enable_dc_asgd=program.enable_dc_asgd,
            print_log=program.print_log,
            wait_port=program.wait_port,
            memory_optimize=build.memory_optimize is not False,
            fuse_small_tensors=build.fuse_small_tensors,
            wire_dtype=build.wire_dtype,
            merge_count=int(flags[MERGE_COUNT]),
            queue_size=int(flags[QUEUE_SIZE]),
            refreshes_in_background=flags["communicator_independent_recv_thread"] == "1",
            sends_per_refresh=int(flags["communicator_min_send_grad_num_before_recv"]),
            send_thread_count=int(flags["communicator_thread_pool_size"]),
            send_wait_times=int(flags["communicator_send_wait_times"]),
            sum_merged_gradients=flags["communicator_is_sgd_optimizer"] == "1",
            rpc_timeout_seconds=int(flags["rpc_deadline"]) / 1000,
            rpc_retry_count=int(flags["rpc_retry_times"]),
            push_thread_count=server._rpc_send_thread_num,
            dense_read_thread_count=server._rpc_get_thread_num,
            lookup_thread_count=server._rpc_prefetch_thread_num,
            server_memory_limit_bytes=server.memory_limit_mb and server.memory_limit_mb << 20,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return every key as plain data, except those that the mode determines."""
        document = {"mode": self.mode.value} | self._get_arguments()
        for section in _CONFIG_CLASSES:
            values, overrides = (
                self._get_config(section).to_dict(),
                self._get_mode_overrides(section),
            )
            document[section] = {name: values[name] for name in values if name not in overrides}
        return document

    @staticmethod
    def from_dict(document: Mapping[str, Any]) -> "Strategy":
        """The inverse of `to_dict`. Only "mode" is required."""
        if not isinstance(document, Mapping):
            raise ValueError(f"a strategy is a table of keys, not a {type(document).__name__}")
        entries = files.normalize_pairs(document.items())
        cls = get_strategy_class(entries.pop("mode", None))
        strategy = cls(
            **{name: entries.pop(name) for name in cls._parameter_names if name in entries}
        )
        for section, values in entries.items():
            if section not in _CONFIG_CLASSES:
                raise ValueError(
                    f"a {cls.mode} strategy doesn't have key {section!r}. "
                    + strategy._suggest_for_unknown_key(section)
                )
            if not isinstance(values, Mapping):
                raise ValueError(f"{section} must be a table of keys, not {values!r}")
            values = files.normalize_pairs(values.items())
            for name, value in strategy._get_mode_overrides(section).items():
                if values.get(name, value) != value:
                    top_level_keys = " and ".join(["mode", *cls._parameter_names])
                    raise ValueError(
                        f"{section}.{name} = {values[name]!r} contradicts {strategy!r}: remove "
                        f"it, and set {top_level_keys} at the top level"
                    )
            strategy._set_section(section, values)
        return strategy

    def _suggest_for_unknown_key(self, unknown_key: str) -> str:
        for section in _CONFIG_CLASSES:
            if unknown_key in self._get_config(section).to_dict():
                return f"It belongs under [{section}]."
        for cls in Strategy.__subclasses__():
            if unknown_key in cls._parameter_names:
                return f"It belongs to mode {cls.mode}."
        return suggest_name(unknown_key, [*self._parameter_names, *_CONFIG_CLASSES])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a .toml or .json file."""
        files.write_document(Path(path), self.to_dict())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Strategy":
        """Read a .toml or .json file. Omitted keys keep their defaults."""
        try:
            return Strategy.from_dict(files.read_document(Path(path)))
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def differences(self, other: "Strategy") -> list[str]:
        """Return a line "key: value != other value" for each key that differs from `other`."""
        values, other_values = self._flatten_keys(), other._flatten_keys()
        return [
            f"{name}: {value!r} != {other_values[name]!r}"
            for name, value in values.items()
            if other_values.get(name, value) != value  # Only a different mode has other keys.
        ]

    def _get_arguments(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._parameter_names}

    def _flatten_keys(self) -> dict[str, Any]:
        document = self.to_dict()
        for section in _CONFIG_CLASSES:
            document |= {
                f"{section}.{name}": value for name, value in document.pop(section).items()
            }
        return document

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Strategy):
            return NotImplemented
        return self.to_dict() == other.to_dict()

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in self._get_arguments().items())
        return f"{type(self).__name__}({arguments})"

    def __str__(self) -> str:
        return files.format_toml(self.to_dict()).rstrip()


def get_strategy_class(mode: object) -> type[Strategy]:
    """Return the class of `mode`, ignoring letter case and the separator character."""
    if mode is None:
        raise ValueError(f"the key 'mode' is missing. Choose from: {', '.join(Mode)}.")
    mode_name = str(mode).strip().lower().replace("_", "-").replace(" ", "-")
    for cls in Strategy.__subclasses__():
        if cls.mode == mode_name:
            return cls
    raise ValueError(f"there is no mode {mode!r}. {suggest_name(mode_name, map(str, Mode))}")
