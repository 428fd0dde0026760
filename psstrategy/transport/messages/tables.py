"""Table specs and dense slices."""

from typing import Any

from psstrategy.tables import DenseSlice, DenseSpec, SparseSpec, spec_from_record
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.round_trip import require_round_trip


def encode_table_spec(spec: DenseSpec | SparseSpec) -> pb.TableSpec:
    record = spec.to_record()
    message = pb.TableSpec(name=record["name"], optimizer=_encode_optimizer(record["optimizer"]))
    if isinstance(spec, DenseSpec):
        message.dense.CopyFrom(pb.DenseTableSpec(shape=record["shape"], dtype=spec.dtype))
    else:
        message.sparse.CopyFrom(_encode_sparse_spec(record))
    require_round_trip(record, _decode_spec_record(message))
    return message


def decode_table_spec(message: pb.TableSpec) -> DenseSpec | SparseSpec:
    return spec_from_record(_decode_spec_record(message))


def encode_dense_slice(dense_slice: DenseSlice) -> pb.DenseSlice:
    shard_index, start, stop = dense_slice
    return pb.DenseSlice(shard_index=shard_index, start=start, stop=stop)


def decode_dense_slice(message: pb.DenseSlice) -> DenseSlice:
    return DenseSlice(message.shard_index, message.start, message.stop)


def _encode_sparse_spec(record: dict[str, Any]) -> pb.SparseTableSpec:
    seed = record["seed"]
    return pb.SparseTableSpec(
        dim=record["dim"],
        init_std=record["init_std"],
        non_negative_seed=seed if seed >= 0 else None,
        negative_seed=seed if seed < 0 else None,
        admit_after=record["admit_after"],
        max_age=record["max_age"],
        max_rows=record["max_rows"],
        initializer=record.get("initializer"),
    )


def _decode_spec_record(message: pb.TableSpec) -> dict[str, Any]:
    record = {"name": message.name, "optimizer": _decode_optimizer(message.optimizer)}
    if message.HasField("dense"):
        if message.dense.HasField("dtype"):
            record["dtype"] = message.dense.dtype
        return record | {"kind": "dense", "shape": list(message.dense.shape)}
    sparse = message.sparse
    if sparse.HasField("initializer"):
        record["initializer"] = _decode_initializer(sparse.initializer)
    return record | {
        "kind": "sparse",
        "dim": sparse.dim,
        "init_std": sparse.init_std,
        "seed": sparse.negative_seed or sparse.non_negative_seed,
        "admit_after": sparse.admit_after,
        "max_age": sparse.max_age if sparse.HasField("max_age") else None,
        "max_rows": sparse.max_rows if sparse.HasField("max_rows") else None,
    }


def _decode_initializer(message: pb.Initializer) -> dict[str, Any]:
    record = {field.name: getattr(message, field.name) for field in message.DESCRIPTOR.fields}
    return record if message.HasField("stream_key") else record | {"stream_key": None}


def _encode_optimizer(layout: dict[str, Any]) -> pb.OptimizerLayout:
    message = pb.OptimizerLayout(kind=layout["kind"])
    if "momentum" in layout:
        message.has_momentum = layout["momentum"]
    if "amsgrad" in layout:
        message.uses_amsgrad = layout["amsgrad"]
    if "initial_accumulator_value" in layout:
        message.initial_accumulator_value = layout["initial_accumulator_value"]
    if "catch_up_decay" in layout:
        message.catch_up_decay = layout["catch_up_decay"]
    return message


def _decode_optimizer(message: pb.OptimizerLayout) -> dict[str, Any]:
    layout: dict[str, Any] = {"kind": message.kind}
    if message.HasField("has_momentum"):
        layout["momentum"] = message.has_momentum
    if message.HasField("uses_amsgrad"):
        layout["amsgrad"] = message.uses_amsgrad
    if message.HasField("initial_accumulator_value"):
        layout["initial_accumulator_value"] = message.initial_accumulator_value
    if message.HasField("catch_up_decay"):
        layout["catch_up_decay"] = message.catch_up_decay
    return layout
