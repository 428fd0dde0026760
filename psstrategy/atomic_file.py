"""Replacing a local file so that a concurrent reader sees either the old or the new content."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replace_atomically(path: Path, *, durable: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and rename it to `path` unless the block raises.

    With `durable`, the content and then the rename are flushed, so both survive a power failure.
    """
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(8)}.partial")
    try:
        yield temporary_path
        if durable:
            sync_path(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
    if durable:
        sync_path(path.parent)


def sync_path(path: Path) -> None:
    """Flush a file's content, or a directory's entries, to the disk."""
    sync_and_close(os.open(path, os.O_RDONLY))


def sync_and_close(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
