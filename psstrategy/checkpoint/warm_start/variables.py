"""The environment variables that give a server its `--init-from` and `--init-exclude`."""

import os


def read_init_from_variable() -> str:
    return os.environ.get("PSSTRATEGY_INIT_FROM", "")


def read_init_exclude_variable() -> list[str]:
    return split_patterns(os.environ.get("PSSTRATEGY_INIT_EXCLUDE", ""))


def split_patterns(text: str) -> list[str]:
    return list(filter(None, map(str.strip, text.split(","))))
