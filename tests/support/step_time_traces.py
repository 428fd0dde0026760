"""Step times from the Pollux artifact (Qiao et al., OSDI 2021), one directory per model."""

from pathlib import Path

import numpy as np
import pandas as pd


def read_trace(directory: Path) -> np.ndarray:
    """Return the five rows of `Timings`, averaged per (nodes, replicas, batch size)."""
    placements = pd.read_csv(directory / "placements.csv", dtype={"placement": str})
    # The placement "244" is three nodes with 2, 4 and 4 replicas.
    placements["num_nodes"] = placements.placement.str.len()
    placements["num_replicas"] = [sum(map(int, digits)) for digits in placements.placement]
    rows = pd.concat([placements, pd.read_csv(directory / "scalability.csv")])
    rows["accum_time"] = rows.step_time - rows.sync_time
    groups = rows.groupby(["num_nodes", "num_replicas", "local_bsz"])[["accum_time", "step_time"]]
    return groups.mean().reset_index().to_numpy(float).T


def make_training_masks(
    trace: np.ndarray, draw_count: int, seed: int
) -> dict[str, list[np.ndarray]]:
    """Return, per split, masks of the configurations to fit on. The others are held out."""
    rng = np.random.default_rng(seed)

    def draw_masks(configuration_count: int) -> list[np.ndarray]:
        return [rng.permutation(trace.shape[1]) < configuration_count for _ in range(draw_count)]

    return {
        "16 random": draw_masks(16),
        "64 random": draw_masks(64),
        "<= 8 replicas": [trace[1] <= 8],
    }


def compute_held_out_error(model, trace: np.ndarray, training_mask: np.ndarray) -> float:
    """Return the mean of |predicted / measured - 1| over the held-out optimizer step times."""
    *configurations, _, measured = trace[:, ~training_mask]
    return float(np.abs(model.predict(*configurations) / measured - 1).mean())
