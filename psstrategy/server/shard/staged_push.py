"""A push between its staging and its application."""

from dataclasses import dataclass, field

import numpy as np

from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.tables.gradient import Gradient
from psstrategy.transport.generated import psstrategy_pb2 as pb


@dataclass(slots=True)
class StagedPush:
    """The gradient's arrays may be views of the worker's shared memory."""

    member: MemberInfo
    weight: float
    gradient: Gradient
    metadata: pb.PushMetadata
    sync_step: int | None = None
    """Not None for a geo exchange whose rows are averaged with other workers'."""
    reserved_bytes: int = 0
    """The memory reserved for its new rows."""
    dense_output: np.ndarray | None = None
    """The commit's pull buffer. The update writes the new values into it, which saves a pass."""
    is_dense_output_filled: bool = False
    sequence_number: int = 0
    assigned_table_ids: tuple[int, ...] = ()
    assigned_values: np.ndarray | None = None
    added_words: dict[int, np.ndarray] = field(default_factory=dict)
    """By table id."""
    reduced_incarnations: tuple[int, ...] = ()
