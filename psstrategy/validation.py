"""Validation of arguments. Each error message starts with the caller's `label`."""

import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

# Kernels compute in float32, where any larger value is infinite.
_FLOAT32_MAX = 3.4e38


def validate_number(label: str, value: Any, below: float = math.inf) -> float:
    """Return `value` as a finite float in [0, below). 0-d arrays and tensors count as numbers."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{label} must be a number, not {value!r}")
    if not 0 <= float(value) < min(below, _FLOAT32_MAX):
        bound = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{label} must be at least 0 and {bound}, not {value!r}")
    return float(value)


def validate_integer(label: str, value: Any, minimum: int, maximum: int = 2**63 - 1) -> int:
    """Return `value` as an int in [minimum, maximum]."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{label} must be an integer, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{label} must be at least {minimum:,}, not {value}")
    if int(value) > maximum:
        raise ValueError(f"{label} must be at most {maximum:,}, not {value}")
    return int(value)


def make_absolute_url(path: str | os.PathLike[str]) -> str:
    """Return a URL or an absolute path, which is valid in any working directory."""
    url = os.fspath(path)
    return url if "://" in url else str(Path(url).expanduser().absolute())


def resolve_url(label: str, path: str | os.PathLike[str] | None) -> str:
    """`make_absolute_url` for an option. None gives an empty string, and a blank path raises."""
    if path is not None and not os.fspath(path).strip():
        raise ValueError(f"{label} is empty: pass a path or a URL")
    return "" if path is None else make_absolute_url(path)


def validate_patterns(label: str, patterns: str | Iterable[str]) -> tuple[str, ...]:
    """One string is one pattern."""
    is_single = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    values = (patterns,) if is_single else tuple(patterns)
    if not all(isinstance(value, str) for value in values):
        raise TypeError(f"{label} must be a string or a list of strings, not {patterns!r}")
    return tuple(map(str, values))
