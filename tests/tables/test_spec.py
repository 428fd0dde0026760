import json

import numpy as np
import pytest

from psstrategy import optim
from psstrategy.tables import DenseSpec, SparseSpec, spec_from_record

SGD_LAYOUT = optim.SGD().get_state_layout()


@pytest.mark.parametrize(
    "spec",
    [
        DenseSpec("w", (np.int64(2), 3), SGD_LAYOUT),
        SparseSpec("é", np.int32(4), SGD_LAYOUT, max_rows=9),
    ],
)
def test_specs_round_trip_through_json(spec):
    parsed_spec = spec_from_record(json.loads(json.dumps(spec.to_record())))
    assert (parsed_spec, hash(parsed_spec), parsed_spec.list_differences(spec)) == (
        spec,
        hash(spec),
        [],
    )


def test_differences_name_the_field_and_both_values():
    spec = SparseSpec("e", 8, SGD_LAYOUT)
    other_spec = SparseSpec("e", 16, optim.SGD(momentum=0.9).get_state_layout())
    assert spec.list_differences(other_spec) == [
        "dim is 8, not 16",
        "the optimizer's momentum is False, not True",
    ]
    adam_spec = SparseSpec("e", 8, optim.Adam().get_state_layout())
    assert spec.list_differences(adam_spec) == ["optimizer is SGD, not Adam"]
    assert spec.list_differences(DenseSpec("e", (8,), SGD_LAYOUT)) == ["kind is sparse, not dense"]


@pytest.mark.parametrize(
    "invalid_field",
    [
        {"dim": 0},
        {"dim": 10**6},
        {"dim": 2.0},
        {"init_std": -1},
        {"seed": None},
        {"admit_after": 0},
        {"max_age": 0},
        {"max_rows": True},
        {"optimizer": {"kind": "Lion"}},
    ],
)
def test_invalid_sparse_spec_error_names_the_table_and_field(invalid_field):
    with pytest.raises((ValueError, TypeError), match=f"'clicks'.*{next(iter(invalid_field))}"):
        SparseSpec(**{"name": "clicks", "dim": 4, "optimizer": SGD_LAYOUT} | invalid_field)


@pytest.mark.parametrize(
    ("name", "shape", "state_layout"),
    [
        ("", (1,), SGD_LAYOUT),
        ("a\nb", (1,), SGD_LAYOUT),
        ("w" * 513, (1,), SGD_LAYOUT),
        ("w", (-1,), SGD_LAYOUT),
        ("w", (2**30, 2**30), SGD_LAYOUT),
        ("w", (1,), optim.RowWiseAdagrad().get_state_layout()),
    ],
)
def test_invalid_dense_spec_is_rejected(name, shape, state_layout):
    with pytest.raises(ValueError, match="table '"):
        DenseSpec(name, shape, state_layout)


def test_records_have_the_keys_of_checkpoint_format_1():
    optimizer = {"kind": "SGD", "momentum": False}
    dense_record = {"kind": "dense", "name": "w", "shape": [2, 3], "optimizer": optimizer}
    sparse_record = {"kind": "sparse", "name": "e", "dim": 4, "optimizer": optimizer}
    sparse_record |= {"init_std": 0.5, "seed": 1, "admit_after": 2, "max_age": 3, "max_rows": 5}
    for spec, record in [
        (DenseSpec("w", (2, 3), optimizer), dense_record),
        (SparseSpec("e", 4, optimizer, 0.5, 1, 2, 3, 5), sparse_record),
    ]:
        assert (spec.to_record(), spec_from_record(record)) == (record, spec)
        set_fields = [value for value in vars(spec).values() if value is not None]
        assert len(record) == 1 + len(set_fields), "a field has no record key"


def test_record_with_an_unknown_key_is_rejected():
    record = SparseSpec("e", 4, SGD_LAYOUT).to_record() | {"codec": "int4"}
    with pytest.raises(ValueError, match=r"table 'e': unknown keys \['codec'\]"):
        spec_from_record(record)
