"""A regression gate over two runs."""

import os
from collections.abc import Callable, Iterable
from numbers import Real
from typing import Any

from psstrategy.runs.checks.loss import check_loss
from psstrategy.runs.checks.memory import check_memory
from psstrategy.runs.checks.metric import check_metric
from psstrategy.runs.checks.speed import check_speed
from psstrategy.runs.curve import LossCurve, compute_time_to_target
from psstrategy.runs.metrics import MetricSpec
from psstrategy.runs.parameters import find_setting_differences
from psstrategy.runs.run import Run
from psstrategy.runs.throughput import DEFAULT_WARM_UP
from psstrategy.runs.verdict import Comparison, TimeToTarget, Verdict, VerdictStatus
from psstrategy.validation import validate_integer, validate_number


class Comparator:
    """Checks whether loss, speed, memory or a logged metric regressed from base to test.

    Each run is a directory written by `psstrategy run`, or the PREFIX of PREFIX_loss.tsv,
    PREFIX_memory.tsv and PREFIX_parameters.json. The error rates are fractions: 0.02 is 2%. The
    first `warm_up` rows are not timed, and only the base's first `compute_steps` rows are checked.
    A check whose file is missing or unreadable returns an UNKNOWN verdict with the cause.

    `metric` names one or more values of `job.log`, each as NAME, NAME:max or NAME:min. Its final
    value may be worse than the base's by the fraction `metric_error_rate`.
    """

    def __init__(
        self,
        base_path_prefix: str | os.PathLike[str] | Run,
        test_path_prefix: str | os.PathLike[str] | Run,
        loss_error_rate: float = 0.02,
        perf_error_rate: float = 0.03,
        mem_error_rate: float = 0.003,
        warm_up: int = DEFAULT_WARM_UP,
        compute_steps: int | None = None,
        *,
        target_loss: float | None = None,
        metric: str | Iterable[str] | None = None,
        metric_error_rate: float = 0.005,
    ) -> None:
        self.loss_error_rate = validate_number("loss_error_rate", loss_error_rate)
        self.perf_error_rate = validate_number("perf_error_rate", perf_error_rate)
        self.mem_error_rate = validate_number("mem_error_rate", mem_error_rate)
        self.metric_error_rate = validate_number("metric_error_rate", metric_error_rate)
        texts = [metric] if isinstance(metric, str) else metric or ()
        self._metrics = list(dict.fromkeys(map(MetricSpec.parse, texts)))
        if len(dict(self._metrics)) < len(self._metrics):
            raise ValueError(f"metric gives one name both directions: {metric!r}")
        self.warm_up = validate_integer("warm_up", warm_up, 0)
        self.compute_steps, self.target_loss = compute_steps, target_loss
        if compute_steps is not None:
            validate_integer("compute_steps", compute_steps, 1)
        if target_loss is not None:
            # A loss may be negative, so only its magnitude is validated.
            is_negative = isinstance(target_loss, Real) and target_loss < 0
            validate_number("target_loss", -target_loss if is_negative else target_loss)
        self.base, self.test = (
            run if isinstance(run, Run) else Run.load(run)
            for run in (base_path_prefix, test_path_prefix)
        )

    def __call__(self) -> Comparison:
        """Run every check."""
        verdicts = self.compare_loss(), self.compare_perf(), self.compare_memory()
        metric_verdicts = {metric.name: self._check_metric(metric) for metric in self._metrics}
        try:
            differences = find_setting_differences(self.base, self.test)
            time_to_target = self.compute_time_to_target()
        except (ValueError, OSError):
            # The verdicts already name the unreadable file.
            differences, time_to_target = {}, None
        return Comparison(*verdicts, differences, time_to_target, metric_verdicts)

    def compare_loss(self) -> Verdict:
        return self._run_check("loss", check_loss, self.loss_error_rate, self.compute_steps)

    def compare_perf(self) -> Verdict:
        limits = self.perf_error_rate, self.warm_up, self.compute_steps
        return self._run_check("perf", check_speed, *limits)

    def compare_memory(self) -> Verdict:
        return self._run_check("memory", check_memory, self.mem_error_rate)

    def compare_metric(self, metric: str) -> Verdict:
        """Check one value of `job.log`, given as NAME, NAME:max or NAME:min."""
        return self._check_metric(MetricSpec.parse(metric))

    def compute_time_to_target(self) -> TimeToTarget | None:
        """Return None unless both runs recorded wall time and losses."""
        if not (self.base.is_native and self.test.is_native):
            return None
        base, test = LossCurve.from_steps(self.base.steps), LossCurve.from_steps(self.test.steps)
        return compute_time_to_target(base, test, self.target_loss) if base and test else None

    def _check_metric(self, metric: MetricSpec) -> Verdict:
        limits = self.metric_error_rate, self.compute_steps
        return self._run_check("metric", check_metric, metric, *limits)

    def _run_check(self, name: str, check: Callable[..., Verdict], *args: Any) -> Verdict:
        try:
            return check(self.base, self.test, *args)
        except (ValueError, OSError) as error:
            return Verdict(name, VerdictStatus.UNKNOWN, str(error))
