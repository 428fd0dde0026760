"""The protocol of a data source."""

from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable


class DataError(ValueError):
    """A file or a split cannot be read as rows. The message names it."""


@runtime_checkable
class DataSource(Protocol):
    """Rows in independent splits. A subclass is optional: any object with these methods will do.

    If the object has a true attribute `follow`, the loop does not end, and `list_splits` is called
    again whenever a worker has nothing to train.
    """

    def list_splits(self) -> Iterable[Any]:
        """Return the same splits in every process.

        A split is a string, path, number or date, or a tuple, list, dict, dataclass or plain
        object of these. Its value is its identity, and its rows must never change.
        """

    def read_split(self, split: Any, start_row: int) -> Iterable[Any]:
        """Yield the rows of `split` from index `start_row`, always in the same order.

        Each chunk is an Arrow record batch or table, a data frame, a dict of columns or a list of
        row dicts. Several splits may be open at once, all on the thread that iterates the batches.
        """
