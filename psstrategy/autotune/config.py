"""Locate and parse the autotuner's JSON config file."""

import argparse
import contextlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from psstrategy.autotune.options import AutotuningOptions, reject_unsupported_key
from psstrategy.autotune.script_flags import get_flag_value
from psstrategy.autotune.trial_config import STRATEGY_SECTIONS, format_strategy
from psstrategy.strategy import Strategy, files, parse_strategy
from psstrategy.strategy.validators import (
    Validator,
    allow_none,
    allow_text,
    integer_validator,
    make_choice_validator,
    make_value_error,
    suggest_name,
)

KeyPath = tuple[str, ...]

_MAX_FILE_BYTES = 1 << 20
_MAX_NESTING_DEPTH = 16
_KEY_PER_ALIAS = {
    "train_micro_batch_size_per_gpu": "batch_size",
    "strategy": "mode",
    "build_strategy.wire_dtype": "wire_dtype",
    "program_config.geo_sgd_need_push_nums": "update_frequency",
}


def _validate_mode(key: str, value: Any) -> str:
    """A mode without a parameter gets no default, so that a separate key can supply one."""
    if not isinstance(value, str) or Path(value).suffix:
        raise make_value_error(key, 'a mode such as "async" or "geo:50"', value)
    strategy = parse_strategy(value)
    return format_strategy(strategy) if ":" in value else strategy.mode.value


_validate_count = allow_text(integer_validator(1))
# The keys that the tuner itself interprets.
TUNER_KEYS: dict[str, Validator] = {
    "mode": _validate_mode,
    "max_staleness": allow_none(allow_text(integer_validator(0))),
    "update_frequency": _validate_count,
    "workers": _validate_count,
    "servers": _validate_count,
    "batch_size": _validate_count,
    "train_batch_size": _validate_count,
    "wire_dtype": make_choice_validator("float32", "bfloat16", "float16"),
}


@dataclass(frozen=True)
class TunerConfig:
    """A parsed file. A key is in `TUNER_KEYS`, a strategy's `section.key`, or a script's key."""

    options: AutotuningOptions = field(default_factory=AutotuningOptions)
    values_per_key: Mapping[str, list[Any]] = field(default_factory=dict)
    """The listed values. A key that the file fixes has a list of one."""
    auto_keys: frozenset[str] = frozenset(TUNER_KEYS)
    """The keys that use their default range."""
    document: Mapping[str, Any] = field(default_factory=dict)
    """The file without its "autotuning" section."""
    path_per_key: Mapping[str, KeyPath] = field(default_factory=dict)
    """The location of each key in `document`."""
    script_flag: str | None = None
    """The script's flag that names the file, if the script reads it too."""

    def get_mapped_flag(self, key: str) -> str | None:
        mappings = self.options.arg_mappings.items()
        return next((flag for name, flag in mappings if normalize_key([name]) == key), None)


def load_config(args: argparse.Namespace) -> TunerConfig:
    """Read the launcher's `--config` or a file in the script's arguments, or return defaults."""
    path, script_flag = _find_config_file(args)
    if path is None:
        return TunerConfig()
    try:
        return parse_config(_read_document(Path(path)), script_flag)
    except OSError as error:
        raise ValueError(f"cannot read the tuner's config {path}: {error.strerror}") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_config(raw_document: Mapping[str, Any], script_flag: str | None = None) -> TunerConfig:
    options_section = files.normalize_pairs(raw_document.items()).get("autotuning", {})
    options = AutotuningOptions.from_dict(options_section)
    document = {
        name: value for name, value in raw_document.items() if normalize_key([name]) != "autotuning"
    }
    for name in document:
        reject_unsupported_key(normalize_key([name]))
    mapped_keys = {normalize_key([name]) for name in options.arg_mappings}
    path_per_key: dict[str, KeyPath] = {}
    values_per_key, auto_keys, has_list = {}, set(), False
    for path, value in _iterate_leaves(document, ()):
        key = normalize_key(path)
        if key in path_per_key:
            first_name, second_name = ".".join(path_per_key[key]), ".".join(path)
            raise ValueError(f"{first_name} and {second_name} are the same key: remove one")
        path_per_key[key] = path
        is_known = is_builtin_key(key) or key in mapped_keys
        if not (is_known or script_flag):
            raise ValueError(_describe_unknown_key(key))
        if isinstance(value, str) and value.strip().lower() == "auto":
            auto_keys.add(key)
        elif is_known or isinstance(value, list):
            has_list |= isinstance(value, list)
            values_per_key[key] = _validate_values(key, value)
    if missing_keys := sorted(mapped_keys - {*path_per_key, *TUNER_KEYS}):
        raise ValueError(
            f'arg_mappings names {missing_keys[0]!r}: give its values outside "autotuning"'
        )
    if not has_list:
        auto_keys = TUNER_KEYS.keys() - values_per_key.keys()
    return TunerConfig(
        options, values_per_key, frozenset(auto_keys), document, path_per_key, script_flag
    )


def is_builtin_key(key: str) -> bool:
    """Return whether `key` belongs to the tuner or to a strategy, rather than to the script."""
    return key in TUNER_KEYS or key.partition(".")[0] in STRATEGY_SECTIONS


def normalize_key(path: Sequence[str]) -> str:
    """Return the canonical dotted key for `path`, whose names may themselves contain dots."""
    parts = (part.strip() for name in path for part in name.split("."))
    key = ".".join(parts).lower().replace("-", "_")
    return _KEY_PER_ALIAS.get(key, key)


def _find_config_file(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """Return the file's path, and the script's flag that names it."""
    path = get_flag_value(args.user_args, "--deepspeed_config")
    if path is None and "--deepspeed_config" in args.user_args:
        raise ValueError("--deepspeed_config needs the path of a JSON file after it")
    if path is not None and (
        args.config is None or Path(args.config).resolve() == Path(path).resolve()
    ):
        return path, "--deepspeed_config"
    if args.config is None and (path := get_flag_value(args.user_args, "--config")):
        # The script's own config may have any format, so a parse error is not the tuner's concern.
        with contextlib.suppress(OSError, ValueError):
            if "autotuning" in _read_document(Path(path)):
                return path, "--config"
    return args.config, None


def _read_document(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError("the tuner's config exceeds the limit of 1 MiB")
    try:
        document = json.loads(content, object_pairs_hook=_reject_duplicate_keys)
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text: save it as UTF-8") from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"the config must be a JSON object, not a {type(document).__name__}")
    return document


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    files.normalize_pairs(pairs)
    return dict(pairs)


def _iterate_leaves(section: Mapping[str, Any], path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    if len(path) > _MAX_NESTING_DEPTH:
        raise ValueError(f"JSON objects are nested more than {_MAX_NESTING_DEPTH} levels deep")
    for name, value in section.items():
        if isinstance(value, Mapping):
            yield from _iterate_leaves(value, (*path, name))
        else:
            yield (*path, name), value


def _validate_values(key: str, raw_value: Any) -> list[Any]:
    """Return the distinct, normalized values of `key`."""
    values = raw_value if isinstance(raw_value, list) else [raw_value]
    if not values:
        raise ValueError(f"the list for {key} is empty: give a value, or remove the key")
    if is_builtin_key(key):
        values = [files.normalize_pairs([(key, value)])[key] for value in values]
    if key in TUNER_KEYS:
        values = [TUNER_KEYS[key](key, value) for value in values]
    section, _, name = key.partition(".")
    if section in STRATEGY_SECTIONS:
        for value in values:
            Strategy.from_dict({"mode": "async", section: {name: value} if name else value})
    return list({json.dumps(value): value for value in values}.values())


def _describe_unknown_key(key: str) -> str:
    if key in AutotuningOptions.__dataclass_fields__:
        return f'{key!r} belongs under "autotuning"'
    return (
        f"the tuner has no key {key!r}. {suggest_name(key, [*TUNER_KEYS, 'autotuning'])} "
        "A key of the script needs a flag in arg_mappings."
    )
