"""A map from ids to vectors, for data that accompanies the rows of a table."""

from psstrategy.optim import SGD
from psstrategy.tables.sparse.table import SparseShard
from psstrategy.tables.spec import SparseSpec


class RowMap(SparseShard):
    """Has no optimizer state and no eviction. A missing id reads as zeros."""

    def __init__(self, table_name: str, dim: int) -> None:
        super().__init__(SparseSpec(table_name, dim, SGD().get_state_layout(), init_std=0.0))
