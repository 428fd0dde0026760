"""What a push may do besides applying gradients: write values, and clip the round's mean."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from psstrategy.tables.typed_values import encode_words
from psstrategy.transport.arena import Arena
from psstrategy.worker.client.flat_layout import FlatLayoutCache
from psstrategy.worker.client.reduction import Reduction
from psstrategy.worker.client.shard_request import ShardRequest, pack_table_ids
from psstrategy.worker.table_handles import DenseTable, TypedTable


class GradientClip(NamedTuple):
    max_norm: float
    excluded_tables: tuple[DenseTable, ...] = ()
    """Their gradients are neither counted in the norm nor scaled."""


@dataclass(frozen=True, slots=True)
class PushOptions:
    """The arrays must not be modified until the push is applied."""

    assigned_values: Mapping[DenseTable, np.ndarray] = field(default_factory=dict)
    """Float32 arrays, which for a typed table are its words."""
    added_values: Mapping[TypedTable, np.ndarray] = field(default_factory=dict)
    clip: GradientClip | None = None
    """Sync only."""
    reduction: Reduction | None = None
    """The reduction from which the push was computed. Without one, `clip` makes its own."""


def merge_push_options(all_options: Sequence[PushOptions | None]) -> PushOptions | None:
    """Return options with the effect of `all_options` in sequence."""
    merged = None
    for options in filter(None, all_options):
        if merged:
            added_values = {
                table: change
                for table, change in merged.added_values.items()
                if table not in options.assigned_values
            }
            for table, change in options.added_values.items():
                earlier_change = added_values.get(table)
                added_values[table] = (
                    change if earlier_change is None else np.add(earlier_change, change)
                )
            assigned_values = {**merged.assigned_values, **options.assigned_values}
            options = replace(options, assigned_values=assigned_values, added_values=added_values)
        merged = options
    return merged


def add_push_options(
    requests: Sequence[ShardRequest], options: PushOptions, layouts: FlatLayoutCache, arena: Arena
) -> None:
    """Extend each shard's stage request. Raises ValueError if a value is not finite."""
    if options.assigned_values:
        layout = layouts.get_layout(tuple(options.assigned_values))
        flat_values = arena.allocate_array(layout.size)
        if not layout.pack_arrays(list(options.assigned_values.values()), flat_values, None):
            pairs = options.assigned_values.items()
            name = next(table.name for table, values in pairs if not np.isfinite(values).all())
            raise ValueError(
                f"table {name!r}: the new values have a NaN or infinite element, so nothing was "
                "pushed; lower the learning rate or check the inputs"
            )
        for request, section in zip(requests, layout.sections, strict=True):
            if section.table_ids:
                request.message.staged_push.assigned_table_ids = pack_table_ids(section.table_ids)
                request.inputs.append(flat_values[section.flat_range])
    for table, change in options.added_values.items():
        request = requests[table.slices[0].shard]
        request.message.staged_push.added_table_ids.append(table.table_id)
        request.inputs.append(encode_words(change))
    if options.reduction:
        for request in requests:
            request.message.staged_push.reduced_incarnations.extend(options.reduction.incarnations)
