"""The objects passed to `job.track`, serialized as JSON so that loading them executes no code."""

import base64
import contextlib
import json
import marshal
import sys
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence, Set, Sized
from typing import Any, Protocol

import numpy as np

from psstrategy.consistency.leases import LoopId

MAX_STATE_BYTES = 8 << 20

# Checkpoints store these keys and the type labels below.
_TYPE_KEY = "~"
_LOOP_END_KEY = ""
_JSON_SCALAR_TYPES = frozenset({bool, int, float, str, type(None)})
_MAPPING_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (dict, Counter, OrderedDict)}
_COLLECTION_TYPES: dict[str, Any] = {cls.__name__: cls for cls in (tuple, set, frozenset)}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class StateTracker:
    """A resumed script skips its finished loops, but reruns the code after them.

    So a state from after a loop also holds the state at that loop's end, to resume from there.

    A position, such as a data loader, belongs to one rank. Once the script pushes outside a loop,
    positions are detached: only `load_positions` loads them.
    """

    def __init__(self) -> None:
        self._object_per_name: dict[str, Stateful] = {}
        self._state_serializer, self._position_serializer = _StateSerializer(), _StateSerializer()
        self._pending_states: dict[str, Any] = {}
        """Loaded states of objects that are not tracked yet, and the state at the loop's end."""
        self.has_detached_positions = False
        self._position_per_name: dict[str, Stateful] = {}
        self._pending_positions: dict[str, Any] = {}
        self._loads_positions = False

    def add_object(self, name: str, stateful: Stateful, is_position: bool | None = None) -> None:
        if not isinstance(name, str) or name == _LOOP_END_KEY:
            raise TypeError(f"job.track: name must be a non-empty string, not {name!r}")
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise TypeError(f"tracked object {name!r} needs state_dict() and load_state_dict()")
        if self._object_per_name.get(name, stateful) is not stateful:
            raise ValueError(f"another object is already tracked as {name!r}: use another name")
        _encode_state(name, stateful.state_dict())
        self._object_per_name[name] = stateful
        if _is_loader(stateful) if is_position is None else is_position:
            self._position_per_name[name] = stateful
        self._load_pending_state(name, stateful)

    def serialize_state(self, omits_positions: bool = False) -> str:
        """Returns "" if no object is tracked."""
        if not self._object_per_name:
            return ""
        omitted_names = self._position_per_name if omits_positions else ()
        return self._state_serializer.serialize_objects(
            self._object_per_name, self._pending_states, omitted_names
        )

    def serialize_positions(self) -> str:
        """Returns "" if no position is tracked."""
        if not self._position_per_name:
            return ""
        return self._position_serializer.serialize_objects(self._position_per_name, {})

    def get_position_length(self) -> int | None:
        """Return the batches in one pass of the position, if it is one object with a length."""
        with contextlib.suppress(
            TypeError, ValueError
        ):  # A loader may lack the length it declares.
            (position,) = self._position_per_name.values()
            return len(position) if isinstance(position, Sized) else None
        return None

    def load_state(
        self, serialized_state: str, loop_id: LoopId | None = None, loads_positions: bool = True
    ) -> None:
        """If the state is from after loop `loop_id`, the state at that loop's end is loaded.

        An object that is not tracked yet gets its state in `add_object`.
        """
        self._pending_states = json.loads(serialized_state) if serialized_state else {}
        self._loads_positions = loads_positions
        loop_end = self._pending_states.get(_LOOP_END_KEY)
        if loop_end and tuple(loop_end["position"]) == loop_id:
            self._pending_states = loop_end["states"]
        for name, stateful in self._object_per_name.items():
            self._load_pending_state(name, stateful)

    def load_positions(self, serialized_positions: str) -> None:
        self._pending_positions = json.loads(serialized_positions)
        for name, stateful in self._position_per_name.items():
            self._load_pending_state(name, stateful)

    def detach_positions(self) -> None:
        self.has_detached_positions = True

    def set_loop_end_state(self, loop_id: LoopId, serialized_state: str) -> None:
        if serialized_state:
            states = json.loads(serialized_state)
            self._pending_states[_LOOP_END_KEY] = {"position": list(loop_id), "states": states}

    def clear_loop_end_state(self) -> None:
        self._pending_states.pop(_LOOP_END_KEY, None)

    def _load_pending_state(self, name: str, stateful: Stateful) -> None:
        if name in self._position_per_name and (
            self.has_detached_positions or not self._loads_positions
        ):
            self._pending_states.pop(name, None)
        for states in (self._pending_states, self._pending_positions):
            if name in states:
                stateful.load_state_dict(_decode_value(states.pop(name)))


def _is_loader(stateful: Stateful) -> bool:
    """Containers and modules, such as `nn.Sequential`, are iterable too."""
    is_container = isinstance(stateful, Mapping | Sequence | Set) or hasattr(stateful, "forward")
    return isinstance(stateful, Iterable) and not is_container


class _StateSerializer:
    """Most steps leave the state as it was, and comparing it is faster than encoding it."""

    def __init__(self) -> None:
        self._cached: tuple[bytes, str] | None = None
        """The marshalled form and the text of the last state, if it had only JSON's types."""

    def serialize_objects(
        self,
        object_per_name: Mapping[str, Stateful],
        other_states: dict[str, Any],
        omitted_names: Collection[str] = (),
    ) -> str:
        states = {
            name: stateful.state_dict()
            for name, stateful in object_per_name.items()
            if name not in omitted_names
        }
        if (cached := self._cached) and cached[0] == _marshal_value([other_states, states]):
            return cached[1]
        text = _serialize_states(states, other_states)
        # Marshal would not distinguish arrays that have the same bytes.
        key = None if f'"{_TYPE_KEY}"' in text else _marshal_value([other_states, states])
        self._cached = (key, text) if key else None
        return text


def _marshal_value(value: Any) -> bytes | None:
    try:
        return marshal.dumps(value, 2)  # Later versions depend on reference counts.
    except ValueError:
        return None


def _serialize_states(states: dict[str, Any], other_states: dict[str, Any]) -> str:
    encoded_states = {name: _encode_state(name, state) for name, state in states.items()}
    serialized_state = json.dumps(other_states | encoded_states, separators=(",", ":"))
    if len(serialized_state) > MAX_STATE_BYTES:
        raise ValueError(
            f"the tracked state of {', '.join(map(repr, states))} takes "
            f"{len(serialized_state):,} bytes, over the limit of {MAX_STATE_BYTES:,}: store "
            "large arrays in tables"
        )
    return serialized_state


def _encode_state(name: str, state: Any) -> Any:
    try:
        return _encode_value(state)
    except (TypeError, RecursionError) as error:
        raise TypeError(f"the state of tracked object {name!r} cannot be saved: {error}") from None


def _encode_value(value: Any) -> Any:
    value_type = type(value)
    if value_type in _JSON_SCALAR_TYPES:
        return value
    if isinstance(value, list):
        return [item if type(item) in _JSON_SCALAR_TYPES else _encode_value(item) for item in value]
    if value_type is dict and _TYPE_KEY not in value and all(type(key) is str for key in value):
        return {
            key: item if type(item) in _JSON_SCALAR_TYPES else _encode_value(item)
            for key, item in value.items()
        }
    if isinstance(value, dict):
        items = [[_encode_value(key), _encode_value(item)] for key, item in value.items()]
        return {
            _TYPE_KEY: value_type.__name__ if value_type.__name__ in _MAPPING_TYPES else "dict",
            "items": items,
        }
    for label, collection_type in _COLLECTION_TYPES.items():
        if isinstance(value, collection_type):
            return {_TYPE_KEY: label, "items": [_encode_value(item) for item in value]}
    if isinstance(value, bytes):
        return {_TYPE_KEY: "bytes", "data": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        label = "array" if isinstance(value, np.ndarray) else "scalar"
        return _encode_value(value.tobytes()) | {
            _TYPE_KEY: label,
            "dtype": value.dtype.str,
            "shape": value.shape,
        }
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        byte_view = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        dtype = str(value.dtype).removeprefix("torch.")
        return _encode_value(byte_view.tobytes()) | {
            _TYPE_KEY: "tensor",
            "dtype": dtype,
            "shape": list(value.shape),
        }
    raise TypeError(
        f"it holds a {value_type.__name__}; use numbers, strings, bytes, arrays, tensors, lists, "
        "tuples, sets and dicts"
    )


def _decode_value(value: Any) -> Any:
    if isinstance(value, list):
        return [_decode_value(item) for item in value]
    if not isinstance(value, dict):
        return value
    label = value.get(_TYPE_KEY)
    if label is None:
        return {key: _decode_value(item) for key, item in value.items()}
    if label in _MAPPING_TYPES:
        return _MAPPING_TYPES[label](dict(_decode_value(value["items"])))
    if label in _COLLECTION_TYPES:
        return _COLLECTION_TYPES[label](_decode_value(value["items"]))
    data = base64.b64decode(value["data"])
    if label == "bytes":
        return data
    if label == "tensor":
        import torch

        tensor = torch.empty(value["shape"], dtype=getattr(torch, value["dtype"]))
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = np.frombuffer(data, np.uint8)
        return tensor
    array = np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
    return array if label == "array" else array[()]
