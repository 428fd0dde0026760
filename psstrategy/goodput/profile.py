"""Running sums of step times per configuration, and the means that the fits take."""

from collections import Counter, defaultdict
from collections.abc import Mapping

import numpy as np

from psstrategy.goodput.timings import (
    Timings,
    validate_configurations,
    validate_float_array,
    validate_timings,
)

Sums = Mapping[str, float]

_FIELDS = ("accum_step_time", "accum_count", "optim_step_time", "optim_sync_time", "optim_count")
_LEGACY_FIELDS = ("accumulation_step_time", "accumulation_count", "step_time", "sync_time", "count")


class TimingProfile:
    """Sums of step times, keyed on (nodes, replicas, atomic batch). Not thread-safe.

    `sums` initializes it from a saved `profile.sums` or from either of AdaptDL's forms. The older
    form has the accumulation steps as a fourth part of its keys.

    >>> profile = TimingProfile()
    >>> profile.add_optim_step(1, 4, 64, step_time=0.75, sync_time=0.25)
    >>> profile.timings().accum_step_time
    array([0.5])
    """

    def __init__(self, sums: Mapping[tuple[int, ...], Sums] | None = None) -> None:
        self._sums: defaultdict[tuple[int, ...], Counter[str]] = defaultdict(Counter)
        for key, entry in (sums or {}).items():
            if len(key) not in (3, 4):
                raise ValueError(
                    f"a profile key is (nodes, replicas, atomic batch[, accum steps]), got {key}"
                )
            self._add_entry(key, entry)

    @property
    def sums(self) -> dict[tuple[int, ...], dict[str, float]]:
        """A copy of the sums, for saving."""
        return {key: dict(entry) for key, entry in self._sums.items()}

    def add_accum_step(
        self, num_nodes: int, num_replicas: int, atomic_bsz: int, step_time: float, count: int = 1
    ) -> None:
        """Record `count` steps that only accumulated and took `step_time` seconds in total."""
        entry = {"accum_step_time": step_time, "accum_count": count}
        self._add_entry((num_nodes, num_replicas, atomic_bsz), entry)

    def add_optim_step(
        self,
        num_nodes: int,
        num_replicas: int,
        atomic_bsz: int,
        step_time: float,
        sync_time: float,
        count: int = 1,
    ) -> None:
        """Record `count` optimizer steps that took `step_time` seconds, including `sync_time`."""
        entry = {"optim_step_time": step_time, "optim_sync_time": sync_time, "optim_count": count}
        self._add_entry((num_nodes, num_replicas, atomic_bsz), entry)

    def timings(self) -> Timings:
        """Mean times of the entries that have an optimizer step: `fit(*profile.timings())`."""
        rows = []
        for key, entry in self._sums.items():
            accum_time, accum_count, optim_time, sync_time, optim_count = (
                entry[field] for field in _get_field_names(key)
            )
            if not optim_count:
                continue
            # An optimizer step less its sync is one more sample of compute time. The older form
            # uses it only if no accumulation step was timed.
            if len(key) == 3 or not accum_count:
                accum_time, accum_count = (
                    accum_time + optim_time - sync_time,
                    accum_count + optim_count,
                )
            rows.append((*key[:3], accum_time / accum_count, optim_time / optim_count))
        if not rows:
            raise ValueError("the profile has no optimizer step yet")
        return validate_timings(*np.transpose(rows))

    def _add_entry(self, key: tuple[int, ...], entry: Sums) -> None:
        validate_configurations(*key[:3])
        field_names = _get_field_names(key)
        if unknown_fields := entry.keys() - set(field_names):
            raise ValueError(
                f"profile entry {key} has {sorted(unknown_fields)}; its fields are {field_names}"
            )
        accum_time, accum_count, optim_time, sync_time, optim_count = (
            float(validate_float_array(f"{field} of {key}", entry.get(field, 0), minimum=0))
            for field in field_names
        )
        if sync_time > optim_time:
            raise ValueError(
                f"the sync time of {key}, {sync_time:g}, exceeds its step time, {optim_time:g}"
            )
        if (accum_time > 0) != (accum_count > 0) or (optim_time > 0) != (optim_count > 0):
            raise ValueError(f"the times and counts of {key} must both be positive: {dict(entry)}")
        self._sums[key].update(entry)


def _get_field_names(key: tuple[int, ...]) -> tuple[str, ...]:
    return _FIELDS if len(key) == 3 else _LEGACY_FIELDS
