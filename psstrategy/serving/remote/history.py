"""The recent versions of one shard. Shards refresh independently, so clients need older ones."""

import time
from collections.abc import Mapping

from psstrategy.checkpoint.manifest import MAX_INCREMENT_COUNT
from psstrategy.serving.local_version import LocalVersion

# A shard that finds a corrupt file stays behind the others until the next chain.
_MAX_VERSION_COUNT = 2 * (MAX_INCREMENT_COUNT + 1)
_MIN_VERSION_COUNT = 2
_MIN_BUDGET_BYTES = 64 << 20
_RETENTION_AFTER_REQUEST_SECONDS = 60.0


class VersionHistory:
    """One thread records versions, and others read.

    Old versions add at most half to the memory, apart from those that clients are requesting.
    """

    def __init__(self) -> None:
        self.versions: Mapping[int, LocalVersion] = {}
        """By id, oldest first. The mapping is replaced and never modified."""
        self._recent_ids: list[int] = []
        self._request_times: dict[int, float] = {}

    def record_request(self, version_id: int) -> None:
        self._request_times[version_id] = time.monotonic()

    def record_version(self, latest: LocalVersion) -> None:
        self._recent_ids = [*self._recent_ids[1 - _MAX_VERSION_COUNT :], latest.version_id]
        min_request_time = time.monotonic() - _RETENTION_AFTER_REQUEST_SECONDS
        self._request_times = {
            version_id: request_time
            for version_id, request_time in self._request_times.copy().items()
            if request_time > min_request_time
        }
        versions = {latest.version_id: latest}
        sizes = latest.get_allocation_sizes()
        latest_bytes = sum(sizes.values())
        max_bytes = latest_bytes + max(latest_bytes // 2, _MIN_BUDGET_BYTES)
        for version_id, version in reversed(list(self.versions.items())):
            if version_id == latest.version_id or version_id not in self._recent_ids:
                continue
            sizes |= version.get_allocation_sizes()
            is_within_budget = (
                len(versions) < _MIN_VERSION_COUNT or sum(sizes.values()) <= max_bytes
            )
            if is_within_budget or version_id in self._request_times:
                versions[version_id] = version
        self.versions = dict(reversed(versions.items()))
