"""Tells the workers that keep replicas of rows, as in geo, which rows were written.

Such a worker's unsent change of a row predates the write, and must not be added to the new value.
While it has unread notices, its pushes and pulls are rejected. It reads them and tries again.
"""

from collections import deque
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from psstrategy.transport.generated import psstrategy_pb2 as pb

_IDS_PER_NOTICE = 32_768


@dataclass
class _Subscriber:
    table_ids: set[int] = field(default_factory=set)
    notices: deque[pb.RowWriteNotice] = field(default_factory=deque)
    acknowledged_count: int = 0
    is_retrying: bool = False


class RowWriteNotices:
    def __init__(self) -> None:
        self._subscriber_per_incarnation: dict[int, _Subscriber] = {}

    def admit_request(self, incarnation: int, pulled_table_ids: Iterable[int]) -> bool:
        """Return False if the worker must read its notices first. Subscribes it to the tables."""
        if (subscriber := self._subscriber_per_incarnation.get(incarnation)) is None:
            subscriber = self._subscriber_per_incarnation[incarnation] = _Subscriber()
        subscriber.table_ids.update(pulled_table_ids)
        # A retry is always admitted, so that other workers' writes cannot starve it.
        is_retrying, subscriber.is_retrying = subscriber.is_retrying, False
        return is_retrying or not subscriber.notices

    def record_write(self, table_id: int, ids: np.ndarray | None, resets_state: bool) -> None:
        """`ids` is None for all rows."""
        subscribers = [
            subscriber
            for subscriber in self._subscriber_per_incarnation.values()
            if table_id in subscriber.table_ids
        ]
        if not subscribers:
            return
        notices = [pb.RowWriteNotice(table_id=table_id, resets_optimizer_state=resets_state)]
        if ids is not None:
            notices = [
                pb.RowWriteNotice(
                    table_id=table_id,
                    ids=ids[start : start + _IDS_PER_NOTICE].tobytes(),
                    resets_optimizer_state=resets_state,
                )
                for start in range(0, len(ids), _IDS_PER_NOTICE)
            ]
        for subscriber in subscribers:
            subscriber.notices += notices

    def read_notice(self, incarnation: int, acknowledged_count: int) -> pb.RowWriteNotice | None:
        """Return the notice after the worker's first `acknowledged_count`, if there is one."""
        subscriber = self._subscriber_per_incarnation.setdefault(incarnation, _Subscriber())
        while subscriber.acknowledged_count < acknowledged_count and subscriber.notices:
            subscriber.notices.popleft()
            subscriber.acknowledged_count += 1
        subscriber.is_retrying = not subscriber.notices
        return subscriber.notices[0] if subscriber.notices else None

    def retain_workers(self, incarnations: Collection[int]) -> None:
        for incarnation in self._subscriber_per_incarnation.keys() - incarnations:
            del self._subscriber_per_incarnation[incarnation]
