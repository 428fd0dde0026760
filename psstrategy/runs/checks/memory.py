"""The memory check. It compares each process separately, since a total can hide one's growth."""

from typing import NamedTuple

import numpy as np

from psstrategy.runs import layout
from psstrategy.runs.checks.relative_error import EPSILON, compute_relative_error
from psstrategy.runs.run import Run
from psstrategy.runs.verdict import Verdict, VerdictStatus

# Native records hold resident memory, which unlike a GPU's tensor memory varies between reruns.
_RESIDENT_NOISE_MB = 4.0


class _ProcessPair(NamedTuple):
    name: str
    rank: int
    base: float
    test: float


def check_memory(base: Run, test: Run, error_rate: float) -> Verdict:
    peaks = []
    for side, run in [("base", base), ("test", test)]:
        memory = run.memory.set_index("rank_id")["memory"]
        if memory.empty:
            return Verdict(
                "memory", VerdictStatus.UNKNOWN, f"the {side} run's memory file has no rows"
            )
        if len(invalid_values := memory[~np.isfinite(memory) | (memory < 0)]):
            rank = int(invalid_values.index[0])
            message = f"the {side} run's memory is {invalid_values.iloc[0]} at rank {rank}"
            return Verdict("memory", VerdictStatus.UNKNOWN, message, worst_rank=rank)
        peaks.append(memory.to_dict())

    is_native = base.is_native and test.is_native
    base_peaks, test_peaks = peaks
    pairs = (
        _pair_by_role(base_peaks, test_peaks)
        if is_native
        else _pair_by_rank(base_peaks, test_peaks, is_native=False)
    )
    if not pairs:
        return Verdict("memory", VerdictStatus.UNKNOWN, "the runs have no rank in common")
    errors = compute_relative_error([pair.base for pair in pairs], [pair.test for pair in pairs])
    noise_megabytes = _RESIDENT_NOISE_MB if is_native else 0.0
    exceeds_limit = (errors > error_rate + EPSILON) & [
        pair.test - pair.base > noise_megabytes for pair in pairs
    ]
    worst_index = int(
        np.where(exceeds_limit, errors, -np.inf).argmax()
        if exceeds_limit.any()
        else errors.argmax()
    )
    worst_pair, worst_error = pairs[worst_index], float(errors[worst_index])
    verdict = Verdict(
        "memory",
        VerdictStatus.from_passed(not exceeds_limit.any()),
        f"worst is {worst_pair.name}: {worst_pair.test:,.1f} against {worst_pair.base:,.1f} MB, "
        f"{worst_error:+.2%} (limit {error_rate:+.2%}); {exceeds_limit.sum()} of {len(pairs)} over",
        base=worst_pair.base,
        test=worst_pair.test,
        error=worst_error,
        limit=error_rate,
        noise=noise_megabytes / worst_pair.base if is_native and worst_pair.base else None,
        worst_error=worst_error,
        worst_rank=worst_pair.rank,
    )
    if verdict and worst_error > error_rate + EPSILON:
        verdict.notes.append(
            f"the growth is within the {noise_megabytes:g} MB by which reruns differ"
        )
    if not is_native and (unpaired_ranks := sorted(base_peaks.keys() ^ test_peaks.keys())):
        verdict.notes.append(
            f"only one run has the ranks {', '.join(map(str, unpaired_ranks[:10]))}"
        )
        verdict.status = VerdictStatus.UNKNOWN if verdict else verdict.status
    return verdict


def _pair_by_rank(
    base: dict[int, float], test: dict[int, float], is_native: bool
) -> list[_ProcessPair]:
    shared_ranks = (rank for rank in base if rank in test)
    return [
        _ProcessPair(layout.format_rank(rank, is_native), rank, base[rank], test[rank])
        for rank in shared_ranks
    ]


def _pair_by_role(base: dict[int, float], test: dict[int, float]) -> list[_ProcessPair]:
    """Pair a process that the base run lacks with the base's largest of the same role."""
    pairs = _pair_by_rank(base, test, is_native=True)
    for rank in sorted(test.keys() - base.keys()):
        if same_role_peaks := [
            peak for base_rank, peak in base.items() if (base_rank < 0) == (rank < 0)
        ]:
            pairs.append(
                _ProcessPair(layout.format_rank(rank, True), rank, max(same_role_peaks), test[rank])
            )
    return pairs
