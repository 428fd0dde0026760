"""One session's calls of the coordinator in a `job.read_batches` loop."""

from collections.abc import Sequence

from psstrategy.consistency.leases import LoopId
from psstrategy.consistency.splits.ledger import SplitLease
from psstrategy.consistency.splits.spec import ListingEntry, SourceSpec
from psstrategy.data.catalog import SourceCatalog
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import encode_loop_id
from psstrategy.transport.messages.splits import (
    decode_split_lease,
    encode_entries,
    encode_source_spec,
)
from psstrategy.transport.rpc import methods
from psstrategy.worker.session.coordinator_client import CoordinatorClient


class SplitClient:
    """Every call may raise `SessionInterruptedError`, or `MismatchError` for a changed entry."""

    def __init__(self, coordinator: CoordinatorClient, catalog: SourceCatalog) -> None:
        self.has_work = True
        """Whether the coordinator had items to lease at the last call."""
        self._coordinator, self._catalog = coordinator, catalog

    def declare_loop(self, loop_id: LoopId, spec: SourceSpec) -> None:
        request = pb.DeclareSourceRequest(
            session=self._coordinator.session_id,
            loop_id=encode_loop_id(loop_id),
            spec=encode_source_spec(spec),
        )
        response = self._coordinator.call(methods.DECLARE_SOURCE, request)
        self._check_unchanged(response.changed_entry_ids)

    def fetch_lease(self, empty_ranges: list[int]) -> SplitLease:
        request = pb.LeaseSplitsRequest(action="LEASE", empty_ranges=empty_ranges)
        lease = decode_split_lease(self._send_request(request).lease)
        self._catalog.require_entries([item.entry for item in lease.items])
        return lease

    def poll(self) -> bool:
        """Return whether an idle worker could take over a part of this worker's rows."""
        return self._send_request(pb.LeaseSplitsRequest(action="POLL")).should_return

    def return_ranges(self, empty_ranges: list[int], item_ranges: list[int]) -> None:
        self._send_request(
            pb.LeaseSplitsRequest(
                action="RETURN", empty_ranges=empty_ranges, returned_ranges=item_ranges
            )
        )

    def report_idle(self, empty_ranges: list[int], new_entries: Sequence[ListingEntry]) -> None:
        self._send_request(
            pb.LeaseSplitsRequest(
                action="IDLE", empty_ranges=empty_ranges, new_entries=encode_entries(new_entries)
            )
        )

    def _send_request(self, request: pb.LeaseSplitsRequest) -> pb.LeaseSplitsResponse:
        request.session.CopyFrom(self._coordinator.session_id)
        response = self._coordinator.call(methods.LEASE_SPLITS, request)
        self._check_unchanged(response.changed_entry_ids)
        self.has_work = response.has_work
        return response

    def _check_unchanged(self, changed_entry_ids: Sequence[int]) -> None:
        if changed_entry_ids:
            raise self._catalog.make_changed_error(list(changed_entry_ids))
