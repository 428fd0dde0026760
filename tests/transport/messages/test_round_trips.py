import json
from pathlib import Path

import attrs
import pytest

import psstrategy as ps
from psstrategy.consistency.batch_size import BatchPlan
from psstrategy.consistency.commit_scheduler import MemberInfo
from psstrategy.consistency.leases import LoopSpec
from psstrategy.consistency.sync_point import SyncPoint, SyncPointWait
from psstrategy.goodput.batch_choice import BatchConfig, BatchSizeLimits
from psstrategy.strategy import Settings
from psstrategy.tables import DenseSpec, SparseSpec
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages import consistency
from psstrategy.transport.messages.checkpoint import decode_checkpoint_part, encode_checkpoint_part
from psstrategy.transport.messages.settings import decode_settings, encode_settings
from psstrategy.transport.messages.tables import decode_table_spec, encode_table_spec
from tests.cluster import MODES, strategy

SGD_LAYOUT = ps.optim.SGD().get_state_layout()
VERSION_1_MANIFESTS = sorted(Path(__file__).parents[2].glob("*/version-1/*/manifest.json"))


def transmit(message):
    return type(message).FromString(message.SerializeToString())


@pytest.mark.parametrize("mode", [*MODES, "half-async:0", "half-async:none"])
def test_settings_of_each_mode_round_trip(mode):
    settings = strategy(mode).resolve()
    assert decode_settings(transmit(encode_settings(settings))) == settings


@pytest.mark.parametrize("name", [name for name in attrs.fields_dict(Settings) if name != "mode"])
def test_each_setting_round_trips(name):
    defaults = strategy().resolve()
    default = getattr(defaults, name)
    value = {bool: not default, str: "other"}.get(type(default), 2**40)
    settings = attrs.evolve(defaults, **{name: value})
    assert decode_settings(transmit(encode_settings(settings))) == settings


@pytest.mark.parametrize(
    "spec",
    [
        DenseSpec("scalar", (), SGD_LAYOUT),
        DenseSpec("é", (3, 0, 2**35), ps.optim.AdamW(amsgrad=True).get_state_layout()),
        DenseSpec("w", (1,), ps.optim.SGD(momentum=0.9).get_state_layout()),
        SparseSpec("rows", 1, ps.optim.RowWiseAdagrad().get_state_layout()),
        SparseSpec("rows", 8, ps.optim.Ftrl().get_state_layout(), 0.0, -(2**63), 3, 5, 2**63 - 1),
        SparseSpec("rows", 8, ps.optim.Adam().get_state_layout(), seed=2**64 - 1),
        SparseSpec("rows", 2, SGD_LAYOUT, initializer=ps.Initializer.uniform(-1, 3)),
        SparseSpec("rows", 2, SGD_LAYOUT, initializer=ps.Initializer("normal", 1, 2, -1, 3, 0)),
    ],
)
def test_table_spec_keeps_its_manifest_record(spec):
    decoded = decode_table_spec(transmit(encode_table_spec(spec)))
    assert json.dumps(decoded.to_record()) == json.dumps(spec.to_record())


def test_version_1_checkpoint_parts_keep_their_text():
    manifests = [json.loads(path.read_text()) for path in VERSION_1_MANIFESTS]
    parts = [part for manifest in manifests for part in manifest["body"]["parts"]]
    assert parts
    for part in parts:
        decoded = decode_checkpoint_part(transmit(encode_checkpoint_part(part)))
        assert json.dumps(decoded) == json.dumps(part)


def test_unknown_record_key_is_not_dropped_silently():
    with pytest.raises(NotImplementedError, match="new_key"):
        encode_checkpoint_part({"shard": 0, "sparse": {}, "dense": {}, "files": [], "new_key": 1})
    with pytest.raises(NotImplementedError, match="new_key"):
        encode_table_spec(DenseSpec("w", (), SGD_LAYOUT | {"new_key": 1}))


def test_sync_points_have_the_values_of_the_proto():
    assert {member.name: member.value for member in SyncPoint} == dict(pb.SyncPoint.items())


LOOP_START = SyncPointWait(SyncPoint.LOOP_START, (1, 2), LoopSpec(3, 4, True, 2**64 - 1), 5)


@pytest.mark.parametrize(
    "wait",
    [
        SyncPointWait(SyncPoint.ENTER),
        LOOP_START,
        SyncPointWait(*LOOP_START[:4], BatchSizeLimits(6, 7, 8, 9)),
    ],
)
def test_wait_round_trips(wait):
    assert consistency.decode_wait(transmit(consistency.encode_wait(wait))) == wait


@pytest.mark.parametrize(
    "wait",
    [
        SyncPointWait(SyncPoint.LOOP_START),
        SyncPointWait(*LOOP_START[:4], BatchSizeLimits(6, 0, 8, 9)),
    ],
)
def test_loop_with_a_zero_size_is_rejected(wait):
    with pytest.raises(ValueError, match="must be positive"):
        consistency.decode_wait(consistency.encode_wait(wait))


def test_member_and_batch_plan_round_trip():
    member, plan = MemberInfo(1, 2, True, 3), BatchPlan(BatchConfig(4, 5), 0.5)
    assert consistency.decode_member(transmit(consistency.encode_member(member))) == member
    assert consistency.decode_batch_plan(transmit(consistency.encode_batch_plan(plan))) == plan
