"""Numbers a script's passes over its sources, equally in every worker and launch."""

from collections.abc import Sequence

from psstrategy.consistency.splits.spec import ListingEntry, PassId


class PassCounter:
    """Counts by entry, so that a loop over other files does not change a source's numbers."""

    def __init__(self) -> None:
        self._phase_and_epoch = (0, 0)
        self._repetition_per_entry_id: dict[int, int] = {}

    def reserve_passes(
        self, phase: int, epoch: int, entries: Sequence[ListingEntry], pass_count: int
    ) -> PassId:
        """Return the first of `pass_count` passes that no earlier loop made over any entry."""
        if (phase, epoch) != self._phase_and_epoch:
            self._phase_and_epoch, self._repetition_per_entry_id = (phase, epoch), {}
        entry_ids, repetitions = [e.entry_id for e in entries], self._repetition_per_entry_id
        repetition = max((repetitions.get(entry_id, 0) for entry_id in entry_ids), default=0)
        repetitions.update(dict.fromkeys(entry_ids, repetition + pass_count))
        return PassId(phase, epoch, repetition)
