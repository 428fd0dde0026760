import asyncio
from types import SimpleNamespace

import pytest

from psstrategy import retry
from psstrategy.retry import RetryPolicy, await_with_retries, call_with_retries


def to_async(function):
    async def call(*arguments):
        return function(*arguments)

    return call


@pytest.fixture
def delays(monkeypatch):
    """The delays so far, on a clock that only they advance."""
    recorded = []
    clock = SimpleNamespace(monotonic=lambda: sum(recorded), sleep=recorded.append)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry, "asyncio", SimpleNamespace(sleep=to_async(recorded.append)))
    return recorded


@pytest.fixture(params=["blocking", "asyncio"])
def run_attempts(request):
    def run(outcomes, before_retry=lambda: None, **options):
        """Each attempt raises or returns the next of `outcomes`."""
        remaining = iter(outcomes)
        policy = RetryPolicy(lambda error: isinstance(error, OSError), **options)

        def attempt():
            if isinstance(outcome := next(remaining), BaseException):
                raise outcome
            return outcome

        if request.param == "blocking":
            return call_with_retries(attempt, policy, before_retry)
        return asyncio.run(await_with_retries(to_async(attempt), policy, to_async(before_retry)))

    return run


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 1]),
        ({"skip_first_delay": True}, [0, 1, 1, 1]),
        ({"backoff_factor": 2}, [1, 2, 4, 8]),
        ({"backoff_factor": 2, "max_delay_seconds": 3}, [1, 2, 3, 3]),
    ],
)
def test_delays_follow_the_policy(run_attempts, delays, options, expected):
    assert run_attempts([OSError()] * 4 + ["result"], delay_seconds=1, **options) == "result"
    assert delays == expected


@pytest.mark.parametrize(
    ("options", "last_attempt"),
    [
        ({"max_retries": 0}, 0),
        ({"max_retries": 2}, 2),
        ({"timeout_seconds": 0}, 0),
        ({"timeout_seconds": 2.5}, 3),
    ],
)
def test_last_error_is_raised_when_retries_end(run_attempts, delays, options, last_attempt):
    errors = [OSError(f"attempt {index}") for index in range(9)]
    with pytest.raises(OSError, match=f"attempt {last_attempt}"):
        run_attempts(errors, delay_seconds=1, **options)
    assert len(delays) == last_attempt


def test_other_errors_are_not_retried(run_attempts, delays):
    with pytest.raises(ValueError):
        run_attempts([ValueError(), "result"], delay_seconds=1)
    assert not delays


def test_before_retry_runs_after_each_delay(run_attempts, delays):
    delay_counts = []
    outcomes = [OSError(), OSError(), "result"]
    run_attempts(outcomes, lambda: delay_counts.append(len(delays)), delay_seconds=1)
    assert delay_counts == [1, 2]
