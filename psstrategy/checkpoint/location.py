"""Resolves a URL from the user to checkpoints, for readers outside the job."""

import copy
from collections.abc import Callable, Iterator
from typing import TypeVar

from psstrategy.checkpoint.layout import CHECKPOINT_NAME_PATTERN
from psstrategy.checkpoint.listing import is_published, list_checkpoint_names, read_checkpoints
from psstrategy.checkpoint.manifest import Corruption, Manifest
from psstrategy.checkpoint.storage import READER_TIMEOUT_SECONDS, Storage, Url
from psstrategy.checkpoint.unrecognized import UnrecognizedEntry, find_unrecognized_entries
from psstrategy.errors import CheckpointError

T = TypeVar("T")

_MAX_LISTING_COUNT = 10


class NoCheckpointError(CheckpointError):
    """A directory has no published checkpoint."""


class CheckpointLocation:
    """A checkpoint directory or, if `checkpoint_name` is set, one checkpoint with any name.

    `storage` is the directory that contains the checkpoints.
    """

    def __init__(self, url: Url) -> None:
        self.storage = Storage(url, READER_TIMEOUT_SECONDS)
        self.checkpoint_name = ""
        parent_storage, name = self.storage.split_root()
        if CHECKPOINT_NAME_PATTERN.fullmatch(name) or (
            is_published(self.storage, "") and not list_checkpoint_names(self.storage)
        ):
            self.storage, self.checkpoint_name = parent_storage, name

    def __str__(self) -> str:
        return self.storage.format_path(self.checkpoint_name)

    def get_subdirectory(self, path: str) -> "CheckpointLocation":
        """For a checkpoint directory inside this one."""
        location = copy.copy(self)
        location.storage = self.storage.get_subdirectory(path)
        return location

    def list_unrecognized_entries(self) -> list[UnrecognizedEntry]:
        return [] if self.checkpoint_name else list(find_unrecognized_entries(self.storage))

    def read_checkpoints(
        self, read_checkpoint: Callable[[Manifest], T]
    ) -> Iterator[T | Corruption]:
        """Yield `read_checkpoint(manifest)`, or the corruption, for at least one checkpoint.

        The latest is first. If a job prunes all the valid ones meanwhile, its new ones follow.
        """
        corrupt_names: set[str] = set()
        names = self._list_names()
        for _ in range(_MAX_LISTING_COUNT):
            has_result = False
            unread_names = [name for name in names if name not in corrupt_names]
            for result in read_checkpoints(self.storage, unread_names, read_checkpoint):
                if isinstance(result, Corruption):
                    corrupt_names.add(result.name)
                else:
                    has_result = True
                yield result
            if has_result:
                return
            previous_names, names = names, self._list_names()
            if names == previous_names:
                break
        else:
            raise CheckpointError(
                f"a running job prunes the checkpoints in {self} faster than they can be read: "
                "increase its --checkpoint-every, or try again when it has ended"
            )
        if not corrupt_names:
            hints = [
                f"; {entry.name!r} is {entry.description}"
                for entry in self.list_unrecognized_entries()
                if entry.has_shard_files
            ]
            raise NoCheckpointError(
                f"{self} contains no published checkpoint: pass the job's --checkpoint-dir, or "
                f"one checkpoint in it{''.join(hints[:1])}"
            )

    def _list_names(self) -> list[str]:
        if self.checkpoint_name:
            return [self.checkpoint_name]
        return list_checkpoint_names(self.storage)
