"""Table definitions. All workers, and the checkpoint that a job resumes from, must agree on them.

The keys of a record are part of the checkpoint format, and do not change with the field names.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from psstrategy.optim.update_rules import (
    UpdateRule,
    parse_dense_update_rule,
    parse_update_rule,
    remove_catch_up_decay,
)
from psstrategy.tables.initializer import Initializer, derive_stream_key
from psstrategy.tables.typed_values import OPAQUE_DTYPE, TYPED_DTYPES, count_words, decode_words
from psstrategy.validation import validate_integer, validate_number

MAX_NAME_LENGTH = 512
MAX_DIM = 65_536
MAX_DENSE_SIZE = 2**40
DEFAULT_INIT_STD = 0.01


@dataclass(frozen=True)
class _TableSpec:
    kind: ClassVar[str]
    _FIELD_PER_RECORD_KEY: ClassVar[dict[str, str]]
    name: str

    def to_record(self) -> dict[str, Any]:
        """The JSON-serializable form that `from_record` parses."""
        fields = dataclasses.asdict(self)
        record: dict[str, Any] = {"kind": self.kind}
        for key, field_name in self._FIELD_PER_RECORD_KEY.items():
            value = fields[field_name]
            record[key] = list(value) if isinstance(value, tuple) else value
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        """Raises ValueError for an unknown key: ignoring it could change the table's meaning."""
        field_per_key = cls._FIELD_PER_RECORD_KEY
        if unknown_keys := record.keys() - {"kind", *field_per_key}:
            raise ValueError(
                f"table {record.get('name')!r}: unknown keys {sorted(unknown_keys)} in the record "
                f"of a {cls.kind} table"
            )
        return cls(**{name: record[key] for key, name in field_per_key.items() if key in record})

    def list_differences(self, other: "_TableSpec") -> list[str]:
        """Phrases such as "dim is 8, not 16", with this spec's value first."""
        if self.kind != other.kind:
            return [f"kind is {self.kind}, not {other.kind}"]
        fields, other_fields = dict(vars(self)), dict(vars(other))
        layout, other_layout = fields.pop("optimizer"), other_fields.pop("optimizer")
        fields["optimizer"], other_fields["optimizer"] = layout["kind"], other_layout["kind"]
        if layout["kind"] == other_layout["kind"]:
            for key in sorted(layout.keys() | other_layout.keys()):
                label = f"the optimizer's {key}"
                fields[label], other_fields[label] = layout.get(key), other_layout.get(key)
        return [
            f"{label} is {value}, not {other_fields[label]}"
            for label, value in fields.items()
            if value != other_fields[label]
        ]

    def _validate_name(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a table's name must be a string, not {self.name!r}")
        if not (0 < len(self.name) <= MAX_NAME_LENGTH and self.name.isprintable()):
            raise ValueError(
                f"table {self.name[:60]!r}: name must have 1 to {MAX_NAME_LENGTH} printable "
                "characters"
            )

    def _normalize_field(self, field_name: str, validate: Callable[..., Any], *bounds: int) -> None:
        value = validate(f"table {self.name!r}: {field_name}", getattr(self, field_name), *bounds)
        object.__setattr__(self, field_name, value)

    def _normalize_optimizer(
        self, state_layout: Mapping[str, Any], parse_rule: Callable[[Any], UpdateRule]
    ) -> None:
        try:
            parse_rule(state_layout)
        except ValueError as error:
            raise ValueError(f"table {self.name!r}: {error}") from None
        object.__setattr__(self, "optimizer", dict(state_layout))


def _validate_shape(label: str, shape: Any) -> tuple[int, ...]:
    if not isinstance(shape, tuple | list):
        raise TypeError(f"{label} must be a tuple of integers, not {shape!r}")
    lengths = tuple(validate_integer(f"{label}[{i}]", length, 0) for i, length in enumerate(shape))
    if math.prod(lengths) > MAX_DENSE_SIZE:
        raise ValueError(f"{label} {lengths} has more than {MAX_DENSE_SIZE:,} values")
    return lengths


@dataclass(frozen=True)
class DenseSpec(_TableSpec):
    kind: ClassVar[str] = "dense"
    _FIELD_PER_RECORD_KEY: ClassVar[dict[str, str]] = {
        "name": "name",
        "shape": "shape",
        "optimizer": "optimizer",
        "dtype": "dtype",
    }

    shape: tuple[int, ...]
    optimizer: dict[str, Any] = dataclasses.field(hash=False)
    dtype: str | None = None
    """Set for a typed table, which is written exactly and takes no gradients."""

    def __post_init__(self) -> None:
        self._validate_name()
        self._normalize_field("shape", _validate_shape)
        # Each update decays all values of a dense table, so there is nothing to catch up on.
        self._normalize_optimizer(remove_catch_up_decay(self.optimizer), parse_dense_update_rule)
        if self.dtype not in (None, OPAQUE_DTYPE, *TYPED_DTYPES):
            raise ValueError(f"table {self.name!r}: dtype {self.dtype!r} is not supported")

    @property
    def size(self) -> int:
        """The number of stored float32 values."""
        return count_words(self.dtype, self.shape) if self.dtype else self.element_count

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    def to_record(self) -> dict[str, Any]:
        """Omits an unset `dtype`, which format 1 does not have."""
        return {key: value for key, value in super().to_record().items() if value is not None}

    def decode_values(self, stored_values: np.ndarray) -> np.ndarray:
        """Return all of the table's flat `stored_values` with its shape and dtype."""
        return decode_words(stored_values, self.dtype or OPAQUE_DTYPE, self.shape)


@dataclass(frozen=True)
class SparseSpec(_TableSpec):
    kind: ClassVar[str] = "sparse"
    _FIELD_PER_RECORD_KEY: ClassVar[dict[str, str]] = {
        "name": "name",
        "dim": "dim",
        "optimizer": "optimizer",
        "init_std": "init_std",
        "seed": "seed",
        "admit_after": "admit_after",
        "max_age": "max_age",
        "max_rows": "max_rows",
        "initializer": "initializer",
    }

    dim: int
    optimizer: dict[str, Any] = dataclasses.field(hash=False)
    init_std: float = DEFAULT_INIT_STD
    seed: int = 0
    admit_after: int = 1
    max_age: int | None = None
    max_rows: int | None = None
    initializer: Initializer | None = None
    """Replaces `init_std`. It becomes None if `init_std` can express it."""

    def __post_init__(self) -> None:
        self._validate_name()
        self._normalize_field("dim", validate_integer, 1, MAX_DIM)
        self._normalize_optimizer(self.optimizer, parse_update_rule)
        self._normalize_field("init_std", validate_number)
        self._normalize_field("seed", validate_integer, -(2**63), 2**64 - 1)
        self._normalize_field("admit_after", validate_integer, 1, 2**31 - 1)
        for field_name in ("max_age", "max_rows"):
            if getattr(self, field_name) is not None:
                self._normalize_field(field_name, validate_integer, 1)
        if self.initializer is not None:
            self._normalize_initializer(self.initializer)

    def to_record(self) -> dict[str, Any]:
        record = super().to_record()
        if self.initializer is None:  # Keeps the record readable as format version 1.
            del record["initializer"]
        return record

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        if "initializer" in record:
            record = {**record, "initializer": Initializer.from_record(record["initializer"])}
        return super().from_record(record)

    def resolve_initializer(self) -> Initializer:
        """Return the table's distribution, with its `stream_key` set."""
        initializer = self.initializer or Initializer.normal(0, self.init_std)
        if initializer.stream_key is not None:
            return initializer
        return dataclasses.replace(initializer, stream_key=derive_stream_key(self.seed, self.name))

    def _normalize_initializer(self, initializer: Initializer) -> None:
        """Give equal distributions equal specs."""
        if not isinstance(initializer, Initializer):
            raise TypeError(
                f"table {self.name!r}: initializer must be a psstrategy.Initializer, not "
                f"{initializer!r}"
            )
        if self.init_std != DEFAULT_INIT_STD:
            raise ValueError(f"table {self.name!r}: pass init_std or initializer, not both")
        if initializer.scale == 0:
            initializer = Initializer.constant(initializer.offset)
        elif initializer.stream_key == derive_stream_key(self.seed, self.name):
            initializer = dataclasses.replace(initializer, stream_key=None)
        is_default = initializer == Initializer.normal(0, abs(initializer.scale))
        object.__setattr__(self, "initializer", None if is_default else initializer)
        object.__setattr__(self, "init_std", initializer.scale if is_default else DEFAULT_INIT_STD)


def spec_from_record(record: Mapping[str, Any]) -> DenseSpec | SparseSpec:
    record = dict(record)
    kind = record.get("kind")
    for spec_class in (DenseSpec, SparseSpec):
        if kind == spec_class.kind:
            return spec_class.from_record(record)
    raise ValueError(f"table {record.get('name')!r}: kind must be dense or sparse, not {kind!r}")
