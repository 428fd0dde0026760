"""The final value and the direction of a metric that a script logged with `job.log`."""

import re
from typing import Literal, NamedTuple, Self

import pandas as pd

_HIGHER_IS_BETTER = {
    *("auc", "auroc", "gauc", "acc", "accuracy"),
    *("f1", "precision", "recall", "ndcg", "r2"),
}
_LOWER_IS_BETTER = {"loss", "logloss", "error", "mse", "rmse", "mae", "perplexity"}


class MetricSpec(NamedTuple):
    """A metric to compare. `direction` is 1 if a higher value is better, and -1 if a lower is."""

    name: str
    direction: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse NAME:max, NAME:min, or a NAME that implies its direction."""
        if not isinstance(text, str):
            raise TypeError(f"metric must be a name such as 'auc', not {text!r}")
        name, _, suffix = text.rpartition(":")
        if name and suffix in ("max", "min"):
            return cls(name, 1 if suffix == "max" else -1)
        if not (direction := infer_metric_direction(text)):
            raise ValueError(
                f"the direction of metric {text!r} is unknown: pass {text}:max if a higher value "
                f"is better, or {text}:min if a lower one is"
            )
        return cls(text, direction)


def infer_metric_direction(name: str) -> Literal[-1, 0, 1]:
    """Return 1 if the words of `name` imply that higher is better, -1 if lower, and else 0."""
    words = set(re.split(r"[^a-z0-9]+", name.lower()))
    return -1 if words & _LOWER_IS_BETTER else 1 if words & _HIGHER_IS_BETTER else 0


def compute_final_metrics(metrics: pd.DataFrame) -> dict[str, float]:
    """Return the mean of the ranks' last values of each name in `Run.metrics`, NaN included."""
    return {
        str(name): _compute_final_value(rows) for name, rows in metrics.groupby("name", sort=False)
    }


def _compute_final_value(rows: pd.DataFrame) -> float:
    rows = rows.drop_duplicates(["rank", "step"], keep="last")
    is_superseded = rows.duplicated("rank", keep="last")
    last_rows = rows[~is_superseded]
    if is_superseded.any():
        # A rank that left the job holds the score of an earlier model. Outside sync, ranks log one
        # evaluation at slightly different steps, so the cutoff is halfway between the last two.
        last_step = last_rows["step"].max()
        previous_step = min(rows["step"][is_superseded].max(), last_step)
        last_rows = last_rows[last_rows["step"] >= (previous_step + last_step) / 2]
    return float(last_rows["value"].mean(skipna=False))
