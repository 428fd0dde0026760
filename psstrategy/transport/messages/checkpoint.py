"""One shard's record in a checkpoint manifest."""

from typing import Any

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.round_trip import require_round_trip


def encode_checkpoint_part(record: dict[str, Any]) -> pb.CheckpointPart:
    message = pb.CheckpointPart(
        shard_index=record["shard"],
        sparse_tables=[
            pb.CheckpointPart.SparseTable(
                name=name,
                update_count=table["updates"],
                is_full=table["full"],
                row_count=table["rows"],
                written_row_count=table["written"],
                removed_row_count=table["removed"],
                decay_clock=table.get("decay_clock", ()),
            )
            for name, table in record["sparse"].items()
        ],
        dense_tables=[
            pb.CheckpointPart.DenseTable(
                name=name, update_count=table["updates"], slot_count=table["slots"]
            )
            for name, table in record["dense"].items()
        ],
        files=map(_encode_file, record["files"]),
        non_finite_table_names=record.get("non_finite_tables", ()),
    )
    require_round_trip(record, decode_checkpoint_part(message))
    return message


def decode_checkpoint_part(message: pb.CheckpointPart) -> dict[str, Any]:
    record: dict[str, Any] = {
        "shard": message.shard_index,
        "sparse": {
            table.name: {
                "updates": table.update_count,
                "full": table.is_full,
                "rows": table.row_count,
                "written": table.written_row_count,
                "removed": table.removed_row_count,
            }
            | ({"decay_clock": list(table.decay_clock)} if table.decay_clock else {})
            for table in message.sparse_tables
        },
        "dense": {
            table.name: {"updates": table.update_count, "slots": table.slot_count}
            for table in message.dense_tables
        },
        "files": list(map(_decode_file, message.files)),
    }
    if message.non_finite_table_names:
        record["non_finite_tables"] = list(message.non_finite_table_names)
    return record


def _encode_file(record: dict[str, Any]) -> pb.CheckpointPart.File:
    return pb.CheckpointPart.File(
        name=record["name"],
        size_bytes=record["bytes"],
        checksum=record["checksum"],
        blocks=[
            pb.CheckpointPart.Block(
                table_name=block["table"],
                kind=block["kind"],
                start=block.get("start"),
                stop=block.get("stop"),
            )
            for block in record["blocks"]
        ],
    )


def _decode_file(message: pb.CheckpointPart.File) -> dict[str, Any]:
    return {
        "name": message.name,
        "bytes": message.size_bytes,
        "checksum": message.checksum,
        "blocks": [
            {"table": block.table_name, "kind": block.kind}
            | ({"start": block.start, "stop": block.stop} if block.HasField("start") else {})
            for block in message.blocks
        ],
    }
