"""Decides what a declared table takes from the source's table of the same name."""

import fnmatch
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from psstrategy.errors import MismatchError
from psstrategy.optim.update_rules import parse_update_rule
from psstrategy.tables import DenseSpec, Initializer, SparseSpec

TableSpec = DenseSpec | SparseSpec


@dataclass(frozen=True)
class TableMatch:
    source_spec: TableSpec | None = None
    """None if the table starts from its own initial values."""
    notes: tuple[str, ...] = ()
    """What the table does not take from the source, as predicates of "table NAME"."""


def is_excluded(table_name: str, patterns: Iterable[str]) -> bool:
    """A name also matches itself, even if it contains a glob character."""
    return any(
        table_name == pattern or fnmatch.fnmatchcase(table_name, pattern) for pattern in patterns
    )


def is_state_compatible(source_spec: TableSpec, spec: TableSpec) -> bool:
    """Whether both optimizers give their state the same meaning, as Adam and AdamW do."""
    return parse_update_rule(source_spec.optimizer).code == parse_update_rule(spec.optimizer).code


def match_table(
    spec: TableSpec,
    source_specs: Mapping[str, TableSpec],
    exclude_patterns: Iterable[str],
    has_optimizer_state: bool,
) -> TableMatch:
    """Raises `MismatchError` if the source's values do not fit and the table is not excluded."""
    if is_excluded(spec.name, exclude_patterns):
        return TableMatch(None, ("starts from initial values (excluded)",))
    if (source_spec := source_specs.get(spec.name)) is None:
        return TableMatch(None, ("starts from initial values (not in the source)",))
    if _describe_shape(source_spec) != _describe_shape(spec):
        raise MismatchError(
            f"table {spec.name!r} is {_describe_shape(spec)}, but {_describe_shape(source_spec)} "
            f"in the source of --init-from: pass --init-exclude {spec.name!r} to start it from "
            "its initial values"
        )
    notes = []
    if not has_optimizer_state:
        if parse_update_rule(spec.optimizer).state_array_count:
            notes.append("starts with new optimizer state (an export has none)")
    elif not is_state_compatible(source_spec, spec):
        change = f"{_describe_optimizer(source_spec)} to {_describe_optimizer(spec)}"
        notes.append(f"starts with new optimizer state (changed from {change})")
    if notes and spec.optimizer["kind"] == "Ftrl":
        notes.append("loses most of each value at its first update (Ftrl derives it from state)")
    if _resolve_initial_values(spec) != _resolve_initial_values(source_spec):
        notes.append(
            "has other initial values for ids without a row (initializer, init_std or seed changed)"
        )
    return TableMatch(source_spec, tuple(notes))


def _resolve_initial_values(spec: TableSpec) -> Initializer | float | None:
    if isinstance(spec, DenseSpec):
        return None
    initializer = spec.resolve_initializer()
    return initializer if initializer.scale else initializer.offset


def _describe_shape(spec: TableSpec) -> str:
    if isinstance(spec, DenseSpec):
        return f"dense with shape {spec.shape}"
    return f"sparse with dim {spec.dim}"


def _describe_optimizer(spec: TableSpec) -> str:
    options = [key for key, value in spec.optimizer.items() if value is True]
    return " with ".join([spec.optimizer["kind"], *options])
