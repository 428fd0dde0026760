"""The program, build, server and debug configs. docs/strategies.md documents each key."""

# ruff: noqa: RUF009 (`declare_key` returns an attrs field, which ruff cannot see)

from typing import Any

import attrs

from psstrategy.strategy import validators
from psstrategy.strategy.base_config import Config, declare_key
from psstrategy.strategy.validators import allow_none, integer_validator, validate_boolean


class RoundRobin:
    """A `split_method`: dense blocks are assigned to the servers in rotation."""


class HashName:
    """A `split_method`: each dense block is assigned to the server that its name hashes to."""


def _validate_split_method(name: str, value: Any) -> type:
    methods = {method.__name__: method for method in (RoundRobin, HashName)}
    method_name = value.__name__ if isinstance(value, type) else value
    return methods[validators.make_choice_validator(*methods)(name, method_name)]


def _declare_thread_count_key(variable: str) -> Any:
    return declare_key(
        integer_validator(1),
        attrs.Factory(
            lambda: validators.read_environment_variable(variable, integer_validator(1), 12)
        ),
    )


@attrs.define(slots=False, kw_only=True)
class DistributeTranspilerConfig(Config):
    """Where dense tensors are placed, and the flags that select a mode."""

    slice_var_up: bool = declare_key(validate_boolean, True)
    split_method: type | None = declare_key(allow_none(_validate_split_method), None)
    min_block_size: int = declare_key(integer_validator(8192), 8192)
    enable_dc_asgd: bool = declare_key(validate_boolean, False)
    print_log: bool = declare_key(validate_boolean, False)
    wait_port: bool = declare_key(validate_boolean, True)
    sync_mode: bool = declare_key(validate_boolean, True)
    runtime_split_send_recv: bool = declare_key(validate_boolean, False)
    half_async: bool = declare_key(validate_boolean, False)
    completely_not_async: bool = declare_key(validate_boolean, False)
    geo_sgd_mode: bool = declare_key(validate_boolean, False)
    geo_sgd_need_push_nums: int = declare_key(integer_validator(1), 100)


@attrs.define(slots=False, kw_only=True)
class BuildStrategy(Config):
    """Buffer reuse, tensor fusion and wire dtype of a worker's communicator."""

    async_mode: bool = declare_key(validate_boolean, False)
    memory_optimize: bool | None = declare_key(allow_none(validate_boolean), None)
    fuse_small_tensors: bool = declare_key(validate_boolean, True)
    wire_dtype: str = declare_key(
        validators.make_choice_validator("float32", "bfloat16", "float16"), "float32"
    )


@attrs.define(slots=False, kw_only=True)
class ServerRuntimeConfig(Config):
    """The threads and memory that each server may use."""

    _rpc_send_thread_num: int = _declare_thread_count_key("FLAGS_rpc_send_thread_num")
    _rpc_get_thread_num: int = _declare_thread_count_key("FLAGS_rpc_get_thread_num")
    _rpc_prefetch_thread_num: int = _declare_thread_count_key("FLAGS_rpc_prefetch_thread_num")
    memory_limit_mb: int | None = declare_key(allow_none(integer_validator(1)), None)


@attrs.define(slots=False, kw_only=True)
class DebugOptions(Config):
    """Which values are dumped during training, and where."""

    dump_param: list[str] = declare_key(validators.validate_names, attrs.Factory(list))
    dump_fields: list[str] = declare_key(validators.validate_names, attrs.Factory(list))
    dump_fields_path: str = declare_key(validators.validate_directory, "dumps")
    dump_file_num: int = declare_key(integer_validator(1), 16)
