"""One request to one shard, before it is sent."""

from functools import lru_cache

import numpy as np

from psstrategy.transport.generated import psstrategy_pb2 as pb


class ShardRequest:
    """A message and its arrays, in the order that the .proto states."""

    __slots__ = ("inputs", "message", "outputs")

    def __init__(self) -> None:
        self.message = pb.PushPullRequest()
        self.inputs: list[np.ndarray] = []
        self.outputs: list[np.ndarray] = []


@lru_cache(maxsize=256)
def pack_table_ids(table_ids: tuple[int, ...]) -> bytes:
    return np.array(table_ids, np.uint32).tobytes()
