"""Validators of single values. Each takes a key and a value, and returns the value to store."""

import contextlib
import difflib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

from psstrategy.validation import validate_integer

Validator = Callable[[str, Any], Any]

# Far above any useful count, and small enough for every integer field and timer downstream.
_INT32_MAX = 2**31 - 1

_environment: ContextVar[Mapping[str, str]] = ContextVar("environment")


def make_value_error(key: str, expected: str, value: object) -> ValueError:
    return ValueError(f"{key} must be {expected}, not {value!r}")


def suggest_name(unknown_name: object, valid_names: Iterable[str]) -> str:
    """Return a sentence with the closest of `valid_names`, or with all if none is close."""
    names = list(valid_names)
    text = str(unknown_name).lower()
    matches = [name for name in names if name.endswith(f"_{text}")]
    matches = matches or difflib.get_close_matches(text, names, n=1)
    return f"Did you mean {matches[0]!r}?" if matches else f"Choose from: {', '.join(names)}."


def parse_decimal(value: Any) -> Any:
    """Return a string of decimal digits as an int, and any other value unchanged."""
    return int(value) if isinstance(value, str) and value.strip().isdecimal() else value


def integer_validator(minimum: int, maximum: int = _INT32_MAX) -> Validator:
    def validate(key: str, value: Any) -> int:
        try:
            return validate_integer(key, value, minimum, maximum)
        except TypeError as error:  # Configs document ValueError for every invalid value.
            raise ValueError(str(error)) from None

    return validate


def allow_text(validator: Validator) -> Validator:
    """Also accept an integer as text, as from the environment or the command line."""

    def validate(key: str, value: Any) -> Any:
        return validator(key, parse_decimal(value))

    return validate


def allow_none(validator: Validator) -> Validator:
    """Also accept None, and the string "none" for it, because TOML has no null."""

    def validate(key: str, value: Any) -> Any:
        if value is None or (isinstance(value, str) and value.strip().lower() == "none"):
            return None
        return validator(key, value)

    return validate


def validate_boolean(key: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise make_value_error(key, "true or false", value)
    return value


def make_choice_validator(*choices: str) -> Validator:
    def validate(key: str, value: Any) -> str:
        for choice in choices:
            if isinstance(value, str) and value.strip().lower() == choice.lower():
                return choice
        raise make_value_error(key, f"one of {', '.join(choices)}", value)

    return validate


def validate_names(key: str, value: Any) -> list[str]:
    if not isinstance(value, list | tuple) or not all(
        isinstance(name, str) and name for name in value
    ):
        raise make_value_error(key, "a list of names", value)
    return list(value)


def validate_directory(key: str, value: Any) -> str:
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or not path:
        raise make_value_error(key, "the path of a directory", value)
    return path


@contextlib.contextmanager
def use_environment(environment: Mapping[str, str]) -> Iterator[None]:
    """Take the defaults of strategies built in this block and thread from `environment`."""
    token = _environment.set(environment)
    try:
        yield
    finally:
        _environment.reset(token)


def read_environment_variable(variable: str, validator: Validator, default: Any) -> Any:
    """Return the validated value of `variable`, or `default` if it is unset or empty."""
    text = _environment.get(os.environ).get(variable, "").strip()
    if not text:
        return default
    return allow_text(validator)(f"The environment variable {variable}", text)
