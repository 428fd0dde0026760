"""The names of everything that psstrategy writes in a checkpoint directory."""

import re
import secrets
from collections.abc import Iterable

MANIFEST_FILE_NAME = "manifest.json"
CORRUPTION_MARKER_NAME = "damaged.txt"
INCOMPLETE_MARKER_NAME = "incomplete"
"""Exists while a checkpoint is written or removed, unlike in a copy that lacks its manifest."""
DEFAULT_EXPORT_NAME = "export.safetensors"
TAGS_DIRECTORY_NAME = "tags"
"""Has one checkpoint directory for each tag, with one full checkpoint in it."""

CHECKPOINT_NAME_PATTERN = re.compile(r"checkpoint-\d+-step-\d+-[0-9a-f]{8}")
TAG_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._=-]{0,99}")
PROBE_NAME_PATTERN = re.compile(r"\.probe-[0-9a-f]{16}")
OWNER_NAME_PATTERN = re.compile(r"\.owner-[0-9a-f]{16}-[0-9a-f]{16}")
SHARD_FILE_PATTERN = re.compile(r"shard-\d+-\d+\.safetensors")
TEMPORARY_FILE_PATTERN = re.compile(
    r"\.?(manifest\.json|damaged\.txt|export\.safetensors)(\.[0-9a-f]{16})?\.partial"
)


def create_checkpoint_name(sequence_number: int, step: int) -> str:
    # The random suffix keeps a suspended server from overwriting its replacement's files.
    return f"checkpoint-{sequence_number:06d}-step-{step}-{secrets.token_hex(4)}"


def parse_sequence_number(checkpoint_name: str) -> int:
    return int(checkpoint_name.split("-")[1])


def format_shard_file_name(shard_index: int, file_index: int) -> str:
    return f"shard-{shard_index}-{file_index:05d}.safetensors"


def parse_shard_file_index(file_name: str) -> int:
    return int(file_name.removesuffix(".safetensors").split("-")[2])


def has_unmarked_shard_files(file_names: Iterable[str]) -> bool:
    """Whether there are shard files with neither a manifest nor the incomplete marker."""
    names = set(file_names)
    return names.isdisjoint([MANIFEST_FILE_NAME, INCOMPLETE_MARKER_NAME]) and any(
        map(SHARD_FILE_PATTERN.fullmatch, names)
    )


def validate_tag(tag: object) -> str:
    """A tag becomes the name of a directory."""
    if not isinstance(tag, str):
        raise TypeError(f"job.save: tag must be a string or None, not {tag!r}")
    if not TAG_PATTERN.fullmatch(tag) or CHECKPOINT_NAME_PATTERN.fullmatch(tag):
        raise ValueError(
            f"job.save: invalid tag {tag!r}: expected 1 to 100 ASCII letters, digits and ._=- "
            "that start with a letter or a digit, and are not the name of a checkpoint"
        )
    return tag


def validate_checkpoint_name(name: str) -> None:
    """Names arrive in RPCs, so this prevents path traversal."""
    if not CHECKPOINT_NAME_PATTERN.fullmatch(name):
        raise ValueError(
            f"invalid name {name!r}: expected the pattern {CHECKPOINT_NAME_PATTERN.pattern}"
        )
