"""The base class of configs: validated assignment, atomic updates and conversion to dicts."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import attrs

from psstrategy.strategy.validators import Validator, suggest_name

# Keys of Paddle's configs for features that psstrategy lacks, each with its reason.
_UNSUPPORTED_KEYS = {
    r".*(nccl|all_?reduce|collective|bkcl).*|reduce_strategy|sync_batch_norm": (
        "it configures NCCL and collective training, and psstrategy trains through servers"
    ),
    r"fuse_.*_ops?|fused_.*|fuse_(gemm|adamw|resunit|relu|dot).*|enable_auto_fusion": (
        "it configures operator fusion, and psstrategy compiles no graph"
    ),
    r"enable_(inplace|addto|sequential_execution|backward_optimizer_op_deps)|build_cinn_pass"
    r"|debug_graphviz_path|remove_unnecessary_lock|cache_runtime_context|mkldnn_.*"
    r"|gradient_scale_strategy|allow_cuda_graph_capture|fix_op_run_order|sequential_run": (
        "it configures Paddle's graph executor, and psstrategy compiles no graph"
    ),
    r"mode": "StrategyFactory chooses the mode, and none of the four is NCCL or collective",
    r"num_trainers|trainer_id|trainers_endpoints|is_distribution": (
        "the launcher assigns each worker its rank and the worker count"
    ),
}


class UnknownKeyError(ValueError, AttributeError):
    """A key that a config lacks, passed in a dict or assigned as an attribute."""

    @classmethod
    def for_key(cls, config_name: str, key: object, valid_keys: list[str]) -> Self:
        hint = suggest_name(key, valid_keys)
        for pattern, reason in _UNSUPPORTED_KEYS.items():
            if re.fullmatch(pattern, str(key)):
                hint = f"This Paddle key has no meaning here: {reason}."
                break
        return cls(f"{config_name} doesn't have key {key!r}. {hint}")


def declare_key(validator: Validator, default: Any) -> Any:
    """Return the attrs field of a config's key."""
    return attrs.field(default=default, metadata={"validator": validator})


class Config:
    """Base of the attrs classes whose fields are declared with `declare_key`."""

    __attrs_attrs__: ClassVar[Any]
    # The strategy that owns this config. It is not a field, so equality ignores it.
    _owner: Any = None

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self)[name] = value if name == "_owner" else self._validate_value(name, value)

    def _validate_value(self, name: str, value: Any) -> Any:
        fields = attrs.fields_dict(type(self))
        if name not in fields:
            raise UnknownKeyError.for_key(type(self).__name__, name, list(fields))
        return fields[name].metadata["validator"](name, value)

    def update(self, values: Mapping[str, Any]) -> None:
        """Set several keys. If one is invalid, none changes."""
        vars(self).update(
            {name: self._validate_value(name, value) for name, value in values.items()}
        )

    def to_dict(self) -> dict[str, Any]:
        """Return a copy of the values as plain data, which `update` accepts."""
        return {
            name: value.__name__ if isinstance(value, type) else value
            for name, value in attrs.asdict(self).items()
        }

    def copy(self) -> Self:
        """Return an equal config that no strategy owns."""
        config = type(self)()
        config.update(self.to_dict())
        return config
