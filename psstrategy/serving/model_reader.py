"""Follows a checkpoint directory: which checkpoint to show, and what to do about a corrupt one."""

import logging
import math
import threading
import time
from collections.abc import Callable

from psstrategy.checkpoint.layout import parse_sequence_number
from psstrategy.checkpoint.location import CheckpointLocation, NoCheckpointError
from psstrategy.checkpoint.manifest import CorruptCheckpointError, Corruption, Manifest
from psstrategy.checkpoint.storage import Url
from psstrategy.errors import CheckpointError
from psstrategy.serving.interface import Reader
from psstrategy.serving.local_version import LocalVersion
from psstrategy.serving.version_builder import VersionBuilder

# Reading a corrupt checkpoint again at every poll would cost its whole size each time.
_CORRUPTION_RETRY_SECONDS = 60.0

_logger = logging.getLogger(__name__)


class ModelReader(Reader):
    """The latest valid checkpoint at `checkpoint_dir`, in memory. It never writes there.

    With `refresh_interval_seconds`, a thread calls `refresh` until `close`. Thread-safe.
    """

    def __init__(self, checkpoint_dir: Url, *, refresh_interval_seconds: float | None = None):
        self._follower = CheckpointFollower(checkpoint_dir)
        if refresh_interval_seconds is not None:
            validate_interval(refresh_interval_seconds)
        self.refresh()
        if refresh_interval_seconds is not None:
            self._follower.start_polling(refresh_interval_seconds)

    @property
    def error(self) -> str | None:
        """Why the last refresh did not reach the latest checkpoint, or None if it did."""
        return self._follower.error

    def get_version(self) -> LocalVersion:
        return self._follower.get_version()

    def refresh(self) -> bool:
        """Raises `CheckpointError` if the storage cannot be read. The shown version then stays."""
        return self._follower.refresh()

    def close(self) -> None:
        self._follower.stop_polling()


def validate_interval(seconds: float) -> None:
    if not 0 < seconds < math.inf:
        raise ValueError(f"the refresh interval must be positive seconds, not {seconds}")


class CheckpointFollower:
    """Keeps the rows of one shard.

    With `on_version`, no checkpoint of the latest chain is skipped, so that the followers of all
    shards pass through the same versions.
    """

    def __init__(
        self,
        url: Url,
        shard_index: int = 0,
        shard_count: int = 1,
        on_version: Callable[[LocalVersion], None] | None = None,
    ) -> None:
        self.error: str | None = None
        self._location, self._on_version = CheckpointLocation(url), on_version
        self._builder = VersionBuilder(self._location.storage, shard_index, shard_count)
        self._version: LocalVersion | None = None
        self._failures: dict[str, tuple[Manifest, str, float]] = {}
        """By name: a corrupt checkpoint, the reason, and when to read it again."""
        self._refresh_lock, self._stop_event = threading.Lock(), threading.Event()

    def get_version(self) -> LocalVersion:
        if self._version is None:
            raise CheckpointError(f"no checkpoint is loaded: {self.error or 'it is being read'}")
        return self._version

    def refresh(self) -> bool:
        with self._refresh_lock:
            previous_version = self._version
            try:
                self._report_error(self._load_latest_checkpoint())
            except CheckpointError as error:
                self._report_error(str(error))
                raise
            return self._version is not previous_version

    def start_polling(self, interval_seconds: float) -> None:
        def refresh_until_stopped() -> None:
            while not self._stop_event.is_set():
                try:
                    self.refresh()
                except CheckpointError:  # It is reported, and the next refresh may succeed.
                    pass
                except Exception as error:
                    self._report_error(repr(error))
                self._stop_event.wait(interval_seconds)

        threading.Thread(target=refresh_until_stopped, name="refresh", daemon=True).start()

    def stop_polling(self) -> None:
        self._stop_event.set()
        with self._refresh_lock:  # Waits for a refresh in progress.
            pass

    def _load_latest_checkpoint(self) -> str | None:
        """Return the reason if that was not possible."""
        corruptions: list[Corruption] = []

        def load_checkpoint(manifest: Manifest) -> None:
            # A corrupt checkpoint never makes the reader go back. A deleted one does.
            if not corruptions or self._is_ahead(manifest):
                self._load_chain(manifest)

        try:
            for result in self._location.read_checkpoints(load_checkpoint):
                if result is None:
                    break
                corruptions.append(result)
        except NoCheckpointError as error:
            return str(error)
        return f"{corruptions[0].name} is corrupt: {corruptions[0].reason}" if corruptions else None

    def _is_ahead(self, manifest: Manifest) -> bool:
        if self._version is None or self._location.checkpoint_name:
            return True
        shown_number = parse_sequence_number(self._version.checkpoint_name)
        return parse_sequence_number(manifest.name) > shown_number

    def _load_chain(self, latest: Manifest) -> None:
        if latest == self._builder.manifest:
            return
        *ancestors, _ = latest.get_chain()
        if self._on_version and self._version and not self._location.checkpoint_name:
            for manifest in filter(self._is_ahead, ancestors):
                self._load_checkpoint(manifest)
        self._load_checkpoint(latest)

    def _load_checkpoint(self, manifest: Manifest) -> None:
        now = time.monotonic()
        self._failures = {name: entry for name, entry in self._failures.items() if entry[2] > now}
        if (failure := self._failures.get(manifest.name)) and failure[0] == manifest:
            raise CorruptCheckpointError(failure[1])
        try:
            self._version = version = self._builder.build_version(manifest)
        except CorruptCheckpointError as error:
            self._failures[manifest.name] = manifest, str(error), now + _CORRUPTION_RETRY_SECONDS
            raise
        if self._on_version:
            self._on_version(version)

    def _report_error(self, error: str | None) -> None:
        if error and error != self.error:
            shown = f"; still showing {self._version.checkpoint_name}" if self._version else ""
            _logger.warning("%s%s", error, shown)
        self.error = error
