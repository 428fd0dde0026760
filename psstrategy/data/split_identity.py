"""Identifies a user's split by its value, equally in every process and launch."""

import dataclasses
import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Mapping, Set
from typing import Any

import attrs
import numpy as np

_TEXT_TYPES = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID)
_MAX_DEPTH = 8


def serialize_split(split: Any) -> str:
    """Return text that is equal for equal splits. Checkpoints hold its hash, so it cannot change.

    `hash`, `repr` and `pickle` would vary with the hash seed, addresses and library versions.
    """
    return json.dumps(_to_json_value(split, _MAX_DEPTH))


def _to_json_value(value: Any, remaining_depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return _to_json_value(value.tolist(), remaining_depth)
    if isinstance(value, os.PathLike | bytes):
        return os.fsdecode(value)
    if isinstance(value, _TEXT_TYPES):
        return str(value)
    if isinstance(value, range | slice):
        value = value.start, value.stop, value.step
    if not remaining_depth:
        raise _make_type_error(value)
    if isinstance(value, tuple | list):
        return [_to_json_value(element, remaining_depth - 1) for element in value]
    # The iteration order of sets, and of dicts built from them, varies between processes.
    elements = value if isinstance(value, Set) else _get_fields(value).items()
    return sorted((_to_json_value(e, remaining_depth - 1) for e in elements), key=json.dumps)


def _get_fields(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        fields = dataclasses.fields(value)
        return {field.name: getattr(value, field.name) for field in fields if field.compare}
    if attrs.has(type(value)):
        return attrs.asdict(value, recurse=False, filter=lambda field, _: bool(field.eq))
    if getattr(value, "__dict__", None) and not callable(value):
        return vars(value)
    raise _make_type_error(value)


def _make_type_error(value: Any) -> TypeError:
    return TypeError(
        f"list_splits() returned a split that contains a {type(value).__name__}, which cannot be "
        "identified across processes: use strings, paths, numbers and dates, or tuples, dicts and "
        "dataclasses of these"
    )
