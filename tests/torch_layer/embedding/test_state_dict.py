"""State dicts, copies and averages carry all rows, including those that were never trained."""

import copy

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.optim import swa_utils

import psstrategy as ps
from psstrategy.torch import Embedding
from tests.torch_layer.embedding.operations import save_and_load
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    DIM,
    MATRIX,
    assert_same,
    create_module,
    create_reference,
    get_table,
    read_matrix,
    wrap,
)


@pytest.fixture
def trainee(shared_job, form):
    module = create_module(form, padding_idx=0, seed=5)
    module.weight.data.uniform_(-1, 2)
    module.weight.data[0] = 0
    (trainee := wrap(module, shared_job)).train_step()
    return trainee


def pass_through_safetensors(module, directory):
    safetensors.torch.save_model(module, directory / "model.safetensors")
    return safetensors.torch.load_file(directory / "model.safetensors")


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "transfer",
    [
        lambda module, _: module.state_dict(),
        lambda module, _: module.state_dict(keep_vars=True),
        lambda module, _: save_and_load(module.state_dict(), weights_only=True),
        lambda module, _: {key: value.cpu().clone() for key, value in module.state_dict().items()},
        pass_through_safetensors,
    ],
)
def test_state_dict_restores_all_rows_under_another_name(
    shared_job, form, trainee, transfer, assign, tmp_path
):
    expected, restored = read_matrix(trainee.module), create_module(form, padding_idx=0)
    restored.load_state_dict(transfer(trainee.module, tmp_path), assign=assign)
    trainee.train_step()
    assert torch.equal(restored(ALL_IDS), expected)
    wrap(restored, shared_job)
    assert torch.equal(restored(ALL_IDS), expected)


def test_state_dict_loads_into_a_module_on_the_meta_device(form, trainee):
    with torch.device("meta"):
        assigned, materialized = create_module(form), create_module(form)
    assigned.load_state_dict(trainee.module.state_dict(), assign=True)
    materialized.to_empty(device="cpu").load_state_dict(trainee.module.state_dict())
    assert_same([assigned(ALL_IDS), materialized(ALL_IDS)], [read_matrix(trainee.module)] * 2)


def test_unbounded_state_dict_has_ascending_ids_and_their_rows(shared_job):
    module = Embedding.from_pretrained(MATRIX[:3], [2**62, -4, 9])
    wrap(module, shared_job)
    state = module.state_dict()
    assert state["ids"].tolist() == [-4, 9, 2**62]
    assert torch.equal(state["rows"], MATRIX[[1, 2, 0]])


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda state: {"weight": state["weight"]}, r"\['ids', 'rows'\] are missing"),
        (lambda state: state | {"ids": state["ids"] + 1}, "from_pretrained"),
        (lambda state: {key: value.half() for key, value in state.items()}, "were converted"),
        (lambda state: {key: value / 2 for key, value in state.items()}, "AveragedModel"),
        (lambda state: state | {"rows": state["rows"][:, :2]}, "size mismatch"),
        (lambda state: {"weight": MATRIX[:, :2]}, "size mismatch"),
        (lambda state: {"weight": MATRIX.numpy()}, "must be a tensor"),
        (lambda state: {"weight": torch.empty(0, DIM)}, "0.1.0 saved it"),
    ],
)
def test_invalid_state_dict_is_rejected_even_if_not_strict(modify, message):
    module = Embedding.from_pretrained(MATRIX)
    with pytest.raises(RuntimeError, match=message):
        module.load_state_dict(modify(module.state_dict()), strict=False)
    assert torch.equal(read_matrix(module), MATRIX)


def test_missing_and_unexpected_keys_are_reported(form):
    result = nn.Sequential(create_module(form)).load_state_dict({"0.bias": MATRIX}, strict=False)
    assert tuple(result) == (["0.weight"], ["0.bias"])


def test_matrix_merged_into_the_state_dict_replaces_the_rows(form):
    module = create_module(form)
    module.load_state_dict(module.state_dict() | {"weight": MATRIX})
    assert torch.equal(read_matrix(module), MATRIX)


def test_state_dict_tensors_reject_writes_that_would_be_lost(trainee):
    for tensor in trainee.module.state_dict().values():
        for alias in tensor, tensor.data, tensor[0:1]:
            with pytest.raises(RuntimeError, match="load_state_dict"):
                alias.copy_(alias.clone().zero_())
        with pytest.raises(ValueError, match="read-only"):
            tensor.numpy()[0] = 0


def test_header_cannot_be_mistaken_for_the_rows():
    module = Embedding.from_pretrained(MATRIX, ALL_IDS + 5)
    with pytest.raises(RuntimeError, match="load_state_dict"):
        module.weight.data.copy_(module.state_dict()["weight"])


@pytest.mark.parametrize("copy_rows", [nn.Module.state_dict, copy.deepcopy])
def test_copy_raises_if_the_job_is_closed(form, copy_rows):
    with ps.connect() as job:
        module = wrap(create_module(form), job).module
    with pytest.raises(ps.JobError, match=r"job is closed.*job\.save\(tag=\.\.\.\)"):
        copy_rows(module)
    assert "shape=(" in repr(module.weight)


def test_state_dict_raises_if_the_rows_do_not_fit_in_memory():
    with pytest.raises(RuntimeError, match=r"job\.save\(tag=\.\.\.\)"):
        Embedding(10**12, DIM).state_dict()


def test_deepcopy_is_a_snapshot_that_can_be_trained_separately(shared_job, trainee):
    snapshot, reference = copy.deepcopy(trainee.module), create_reference(trainee.module)
    trainee.train_step()
    expected = read_matrix(trainee.module)
    for member in wrap(snapshot, shared_job), reference:
        member.train_step([3, 1])
    assert_same(read_matrix(snapshot), read_matrix(reference.module))
    assert torch.equal(read_matrix(trainee.module), expected)


def test_copies_made_before_wrapping_have_the_same_initial_rows(shared_job, form):
    module, loaded = create_module(form), create_module(form)
    early_rows = module([3]) if form == "bounded" else None
    inside, outside = copy.deepcopy(module), copy.deepcopy(module)
    loaded.load_state_dict(module.state_dict()) if form == "unbounded" else None
    wrap(nn.ModuleList([module, inside, loaded]), shared_job)
    for other in inside, outside, *([loaded] if form == "unbounded" else []):
        assert torch.equal(other(ALL_IDS), module(ALL_IDS))
    assert early_rows is None or torch.equal(module([3]), early_rows)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.8)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn(), "use_buffers": True},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.8)},
    ],
)
def test_averaged_model_matches_pytorch(shared_job, form, options):
    averaged = swa_utils.AveragedModel(module := create_module(form), **options)
    trainee = wrap(module, shared_job)
    reference = create_reference(module)
    expected = swa_utils.AveragedModel(reference.module, **options)
    for member, average in (trainee, averaged), (reference, expected):
        for first_id in range(4):
            member.train_step([first_id, 5])
            average.update_parameters(member.module)
    assert_same(averaged(ALL_IDS), expected(ALL_IDS))
    module.load_state_dict(averaged.module.state_dict())
    trainee.optimizer.zero_grad()
    trainee.optimizer.step()
    assert_same(torch.from_numpy(get_table(trainee).pull(ALL_IDS)), expected(ALL_IDS))


def test_average_of_independently_initialized_tables_is_rejected(shared_job):
    first, second = (wrap(Embedding(DIM), shared_job).module for _ in range(2))
    with pytest.raises(RuntimeError, match="iter_rows"):
        first.weight.data.lerp_(second.weight.data, 0.5)
