"""Reading and writing of strategy files in JSON and TOML."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

FILE_SUFFIXES = (".toml", ".json")
_MAX_FILE_BYTES = 1 << 20


def _is_json(path: Path) -> bool:
    if path.suffix.lower() not in FILE_SUFFIXES:
        raise ValueError("the name of a strategy file must end in .toml or .json")
    return path.suffix.lower() == ".json"


def normalize_pairs(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    """Normalise letter case, hyphens and a 5 written as "5" or 5.0. Reject duplicate keys."""
    table: dict[str, Any] = {}
    for raw_name, value in pairs:
        name = str(raw_name).strip().lower().replace("-", "_")
        if name in table:
            raise ValueError(f"the key {name!r} is given twice")
        is_integer_text = (
            isinstance(value, str) and value.isdecimal() and not name.endswith("_path")
        )
        is_integral_float = isinstance(value, float) and value.is_integer()
        table[name] = int(value) if is_integer_text or is_integral_float else value
    return table


def read_document(path: Path) -> Any:
    import tomllib

    is_json = _is_json(path)
    with path.open("rb") as file:
        content = file.read(_MAX_FILE_BYTES + 1)
    if len(content) > _MAX_FILE_BYTES:
        raise ValueError("a strategy file must not exceed 1 MiB")
    try:
        if is_json:
            return json.loads(content, object_pairs_hook=normalize_pairs)
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text: save it as UTF-8") from None
    except (json.JSONDecodeError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"not valid {'JSON' if is_json else 'TOML'}: {error}") from None


def write_document(path: Path, document: Mapping[str, Any]) -> None:
    text = json.dumps(document, indent=2) + "\n" if _is_json(path) else format_toml(document)
    path.write_text(text, encoding="utf-8")


def format_toml(document: Mapping[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps(_replace_none_with_text(document))


def _replace_none_with_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _replace_none_with_text(item) for name, item in value.items()}
    return "none" if value is None else value
