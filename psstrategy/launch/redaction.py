"""Keeps a job's secrets out of its status, run record, logs and plan."""

import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from psstrategy.checkpoint.redaction import redact_secrets, redact_url
from psstrategy.launch.spec import JobSpec

_PLACEHOLDER = "***"
# Matches the end of a variable's or an option's name, so that TOKEN_FILE or --max-tokens does not.
_SECRET_NAME_PATTERN = re.compile(
    r"(^|[-_.])(secret|token|password|passwd|connection[-_]string"
    r"|(secret|api|access|account|private)[-_]?key)$",
    re.IGNORECASE,
)
_ASSIGNMENT_PATTERN = re.compile(r"[\w.-]+=")
# Replacing a shorter value everywhere would corrupt unrelated text.
_MIN_SECRET_LENGTH = 8


def redact_command(spec: JobSpec) -> list[str]:
    """The script and its arguments, without URL credentials and the values of secret options."""
    return [os.fspath(spec.script), *redact_arguments(spec.script_args)]


def redact_arguments(arguments: Iterable[str]) -> list[str]:
    return [prefix + redacted for prefix, _, redacted in _split_arguments(arguments)]


class SecretRedactor:
    """Replaces the secrets of `spec` and of the environment in arbitrary text. Thread-safe."""

    def __init__(self, spec: JobSpec) -> None:
        self._urls = [url for url in (spec.checkpoint_url, spec.init_url, spec.ray) if url]
        self._replacements: list[tuple[str, str]] = []
        for _, value, redacted in _split_arguments(spec.script_args):
            self.add_secret(value, redacted)
        for value, redacted in _redact_values({**os.environ, **spec.env}):
            self.add_secret(value, redacted)

    def add_secret(self, value: str, replacement: str = _PLACEHOLDER) -> None:
        if value != replacement and len(value) >= _MIN_SECRET_LENGTH:
            # Longest first, because one secret may contain another.
            replacements = [*self._replacements, (value, replacement)]
            self._replacements = sorted(replacements, key=lambda pair: -len(pair[0]))

    def redact_text(self, text: str) -> str:
        for value, replacement in self._replacements:
            text = text.replace(value, replacement)
        for url in self._urls:
            text = redact_secrets(text, url)
        return text

    def redact_bytes(self, data: bytes) -> bytes:
        return os.fsencode(self.redact_text(os.fsdecode(data)))


def _split_arguments(arguments: Iterable[str]) -> Iterator[tuple[str, str, str]]:
    """Split each argument into its `NAME=` prefix, its value and the redacted value."""
    option_name = ""  # The previous argument, if this one may be its value.
    for argument in arguments:
        prefix = match[0] if (match := _ASSIGNMENT_PATTERN.match(argument)) else ""
        value = argument.removeprefix(prefix)
        is_option = argument.startswith("--")
        if not is_option and _SECRET_NAME_PATTERN.search(option_name):
            yield "", argument, _PLACEHOLDER
        else:
            yield prefix, value, _redact_value(prefix.removesuffix("="), value)
        option_name = argument if is_option and not prefix else ""


def _redact_values(settings: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield each string in `settings` with its redacted form."""
    for name, value in settings.items():
        if name.startswith("FSSPEC_"):  # FSSPEC_<PROTOCOL> holds that protocol's options as JSON.
            with contextlib.suppress(ValueError):
                value = json.loads(value) if value.lstrip().startswith("{") else value
        if isinstance(value, dict):
            yield from _redact_values(value)
        elif isinstance(value, str):
            yield value, _redact_value(name, value)


def _redact_value(name: str, value: str) -> str:
    return _PLACEHOLDER if _SECRET_NAME_PATTERN.search(name) else redact_url(value)
