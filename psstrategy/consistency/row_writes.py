"""Decides whether a write of rows is applied, so that each takes effect once.

Rules:

1. A worker numbers its writes. A number that the job has recorded is a retry, and has no effect.
2. A resumed script and a replacement worker run from the top, and so repeat the writes outside
   loops. A write is identified by its site in the script: the next loop id, the table, the kind,
   and a digest of its ordinal and its ids. Values are not compared, since a script may draw them
   at random. A repeated write is skipped if the job has trained since, or if its first writer
   was interrupted or lost: values that were computed from the rows must not be applied twice.
3. If the job has trained since other writes at that site, the script's ids have changed: its
   vocabulary has grown, for example. An assignment then adds only the rows that are missing.
4. When every worker makes the same write before it trains, only the first is applied. A slow
   worker's copy would overwrite what a fast worker has trained.
5. A job that finishes forgets the writes that neither follow nor precede training. Such a script
   only edits the model, and the user who runs it again means to write again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto
from typing import Any, NamedTuple

from psstrategy.consistency.leases import LoopId

# Beyond this many digests, a repeated write falls under rule 3.
_MAX_DIGEST_COUNT = 16_384
_MAX_SAVED_CLIENT_COUNT = 4096


class RowWriteKind(IntEnum):
    """The values are those of the .proto, and the names are stored in checkpoints."""

    ASSIGN = 0
    OVERWRITE = 1
    """As `ASSIGN`, but a stored row keeps its optimizer state."""
    DELETE = 2
    REPLACE = 3
    """As `ASSIGN`, after deleting every row."""


class RowWriteVerdict(Enum):
    APPLY = auto()
    INSERT_MISSING = auto()
    """Rule 3."""
    REPEATED = auto()
    """Rule 2."""
    DUPLICATE = auto()
    """Rules 1 and 4."""

    @property
    def changes_rows(self) -> bool:
        return self in (RowWriteVerdict.APPLY, RowWriteVerdict.INSERT_MISSING)


class RowWriteSite(NamedTuple):
    loop_id: LoopId
    table_name: str
    kind: RowWriteKind


class RowWriteIdentity(NamedTuple):
    """`site` is None inside a loop, which never repeats a batch that the job has trained."""

    client_id: int
    write_number: int
    site: RowWriteSite | None = None
    id_digest: int = 0
    may_be_repeated: bool = False
    """The process began after the job did, and has not pushed yet."""
    content_digest: int = 0
    """Nonzero if rule 4 applies."""
    follows_training: bool = False
    """The script has a push or a loop before this write."""


@dataclass
class _SiteHistory:
    global_step: int
    """When the site's first write was applied."""
    follows_training: bool
    client_per_digest: dict[int, int | None] = field(default_factory=dict)
    """None for a write from before the restored checkpoint."""
    client_ids: set[int] = field(default_factory=set)
    """Those whose writes here are new."""


class RowWriteLedger:
    """`job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, job_record: dict[str, Any]) -> None:
        self.applied_count = 0
        """The changes in this generation that a checkpoint must have."""
        record = job_record.get("row_writes", {})
        self._write_number_per_client: dict[int, int] = {
            int(client_id): number for client_id, number in record.get("numbers", {}).items()
        }
        self._history_per_site = {
            RowWriteSite(tuple(site["position"]), site["table"], RowWriteKind[site["kind"]]): (
                _SiteHistory(
                    site["step"],
                    site["follows_training"],
                    {int(digest, 16): None for digest in site["digests"]},
                )
            )
            for site in record.get("sites", ())
        }
        self._digest_count = sum(len(site["digests"]) for site in record.get("sites", ()))
        self._content_digests: set[int] = set()

    def to_record(self) -> dict[str, Any]:
        if not self._write_number_per_client:
            return {}
        numbers = list(self._write_number_per_client.items())[-_MAX_SAVED_CLIENT_COUNT:]
        sites = [
            {
                "position": list(site.loop_id),
                "table": site.table_name,
                "kind": site.kind.name,
                "step": history.global_step,
                "follows_training": history.follows_training,
                "digests": [f"{digest:x}" for digest in history.client_per_digest],
            }
            for site, history in self._history_per_site.items()
        ]
        return {"row_writes": {"numbers": {str(key): n for key, n in numbers}, "sites": sites}}

    def decide_write(
        self, write: RowWriteIdentity, global_step: int, is_client_lost: Callable[[int], bool]
    ) -> RowWriteVerdict:
        if write.write_number <= self._write_number_per_client.get(write.client_id, 0):
            return RowWriteVerdict.DUPLICATE
        if write.content_digest in self._content_digests:
            return RowWriteVerdict.DUPLICATE
        history = self._history_per_site.get(write.site) if write.site else None
        if not (write.site and history) or write.client_id in history.client_ids:
            return RowWriteVerdict.APPLY
        if history.client_per_digest.get(write.id_digest, 0) is None:
            return RowWriteVerdict.REPEATED
        if not write.may_be_repeated:
            return RowWriteVerdict.APPLY
        has_trained = global_step > history.global_step
        if write.id_digest in history.client_per_digest:
            first_client_id = history.client_per_digest[write.id_digest]
            is_lost = first_client_id is not None and is_client_lost(first_client_id)
            return RowWriteVerdict.REPEATED if has_trained or is_lost else RowWriteVerdict.APPLY
        if not has_trained or write.site.kind is RowWriteKind.DELETE:
            return RowWriteVerdict.APPLY
        if write.site.kind is RowWriteKind.REPLACE:
            return RowWriteVerdict.REPEATED
        return RowWriteVerdict.INSERT_MISSING

    def record_write(
        self, write: RowWriteIdentity, global_step: int, verdict: RowWriteVerdict
    ) -> None:
        """Call when the shards execute `verdict`."""
        last_number = self._write_number_per_client.get(write.client_id, 0)
        self._write_number_per_client[write.client_id] = max(last_number, write.write_number)
        if not verdict.changes_rows:
            return
        self.applied_count += 1
        if write.content_digest and len(self._content_digests) < _MAX_DIGEST_COUNT:
            self._content_digests.add(write.content_digest)
        if write.site is None:
            return
        new_history = _SiteHistory(global_step, write.follows_training)
        history = self._history_per_site.setdefault(write.site, new_history)
        if verdict is RowWriteVerdict.APPLY and write.site.kind is not RowWriteKind.DELETE:
            history.client_ids.add(write.client_id)
        is_new_digest = write.id_digest not in history.client_per_digest
        if not is_new_digest or self._digest_count < _MAX_DIGEST_COUNT:
            self._digest_count += is_new_digest
            history.client_per_digest[write.id_digest] = write.client_id

    def finish_job(self, global_step: int) -> None:
        """Rule 5. Call before the job's last checkpoint."""
        for site, history in list(self._history_per_site.items()):
            if history.global_step == global_step and not history.follows_training:
                del self._history_per_site[site]
                self._digest_count -= len(history.client_per_digest)
                self.applied_count += 1
        self._content_digests.clear()
