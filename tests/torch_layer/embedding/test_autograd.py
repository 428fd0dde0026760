"""Gradients, hooks, compilation and logging."""

import copy

import pytest
import torch
from torch import nn

from psstrategy.torch import DistributedOptimizer, Embedding, EmbeddingBag
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    DIM,
    MATRIX,
    ROW_COUNT,
    assert_same,
    create_module,
    create_reference,
    get_table,
    read_matrix,
    wrap,
)

IDS = torch.tensor([1, 4, 4])


@pytest.fixture
def assert_same_effect(shared_job, form):
    """Return a function that runs `use(module)` and a step on both modules, and compares."""

    def run_on_both(use, **options):
        trainee = wrap(create_module(form, **options), shared_job)
        results = []
        for module, optimizer in trainee, create_reference(trainee.module):
            result = use(module)
            optimizer.step()
            results.append((result, read_matrix(module)))
        assert_same(*results)

    return run_on_both


def test_autograd_grad_returns_the_gradient_and_accumulates_nothing(assert_same_effect):
    def use(module):
        module(IDS[:1]).sum().backward()
        scale = torch.tensor(2.0, requires_grad=True)
        loss = (module(IDS).sin() * scale).sum() + module(IDS[:1]).sum()
        gradients = torch.autograd.grad(loss, [module.weight, scale], retain_graph=True)
        unused = torch.autograd.grad(scale * 2, module.weight, allow_unused=True)
        [zeros] = torch.autograd.grad(scale * 2, module.weight, materialize_grads=True)
        with pytest.raises(RuntimeError, match="allow_unused=True"):
            torch.autograd.grad(scale * 2, module.weight)
        loss.backward(inputs=[scale], retain_graph=True)
        loss.backward(inputs=[module.weight])
        module.weight.grad += gradients[0] * 0.5
        return gradients[0][ALL_IDS], gradients[1], unused, zeros[ALL_IDS]

    assert_same_effect(use)


def test_gradient_penalty_on_the_output_reaches_the_rows(assert_same_effect):
    def use(module):
        rows = module(IDS)
        [gradient] = torch.autograd.grad(rows.sin().sum(), rows, create_graph=True)
        gradient.square().sum().backward()

    assert_same_effect(use)


def test_differentiable_gradient_of_the_weight_is_rejected(form):
    module = create_module(form, init_std=0)
    with pytest.raises(RuntimeError, match="create_graph=True"):
        torch.autograd.grad(module(IDS).sin().sum(), module.weight, create_graph=True)


def test_tensor_hooks_see_each_backward_pass_once(assert_same_effect):
    def freeze_row(gradient):
        gradient = gradient.clone()
        gradient[1] = 0
        return gradient

    def use(module):
        seen, weight = [], module.weight
        weight.register_hook(lambda gradient: seen.append(gradient[ALL_IDS]))
        handle = weight.register_hook(lambda gradient: gradient.clamp(-2.5, 2.5) * 2)
        weight.register_hook(freeze_row)
        weight.register_post_accumulate_grad_hook(lambda _: seen.append(weight.grad.norm()))
        for _ in range(2):
            (module(IDS).sum() + module(IDS[1:]).sum()).backward()
            handle.remove()
        return seen

    assert_same_effect(use)


@pytest.mark.filterwarnings("ignore:Full backward hook")
def test_module_hooks_match_pytorch(assert_same_effect):
    def use(module):
        seen = []
        module.register_forward_pre_hook(lambda _, args: (args[0] + 1,))
        module.register_forward_hook(lambda _, args, output: output * 2)
        module.register_full_backward_hook(lambda _, inputs, outputs: seen.append(outputs[0]))
        module(IDS).sin().sum().backward()
        return seen

    assert_same_effect(use)


def test_freezing_and_unfreezing_match_pytorch(assert_same_effect):
    def use(module):
        module.weight.requires_grad = False
        is_tracked = module(IDS).requires_grad
        module.requires_grad_(True)(IDS).sum().backward()
        with pytest.raises(RuntimeError, match="requires grad"):
            module.weight[1] = 0
        with pytest.raises(RuntimeError, match="requires grad"):
            module.weight[1].zero_()
        return is_tracked

    assert_same_effect(use)


@pytest.mark.parametrize("module_class", [Embedding, EmbeddingBag])
def test_jagged_input_matches_pytorch(assert_same_effect, module_class):
    def use(module):
        ids = torch.nested.nested_tensor([IDS, IDS[:0], ALL_IDS], layout=torch.jagged)
        output = module(ids)
        if output.is_nested:
            assert output.shape[:2] == ids.shape
            output = output.values()
        output.sin().sum().backward()
        return output

    assert_same_effect(use, module_class=module_class, padding_idx=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_conversion_keeps_the_weight_and_its_rows(shared_job, form, dtype):
    trainee = wrap(module := create_module(form), shared_job)
    weight, rows = module.weight, read_matrix(module)
    assert module.to(dtype).weight is weight and weight.dtype == dtype
    module.load_state_dict(module.state_dict())
    assert torch.equal(module(ALL_IDS), rows.to(dtype))
    trainee.optimizer.step()
    assert torch.equal(module.float()(ALL_IDS), rows)


def test_compiled_function_may_use_the_weight(assert_same_effect):
    def use(module):
        def compute_loss(ids):
            return (module(ids) * module.weight[ids + 1] / module.weight.shape[1]).sum()

        torch.compiler.reset()
        torch.compile(compute_loss, backend="eager")(IDS).backward()

    assert_same_effect(use)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore:.*jit.trace")
def test_compiled_penalty_and_tracing_are_rejected(shared_job):
    module = wrap(Embedding(DIM), shared_job).module
    with pytest.raises(RuntimeError, match="weight_decay"):
        torch.compile(lambda: module.weight.pow(2).sum(), backend="eager")()
    with pytest.raises(RuntimeError, match="iter_rows"):
        torch.tensor(module.weight)
    with pytest.raises(RuntimeError, match="as constants"):
        torch.jit.trace(module, IDS)
    with pytest.raises(RuntimeError, match="flow through a copy"):
        (module.weight * 2)[IDS]


def test_logging_and_counting_use_the_stored_rows(shared_job, form):
    trainee = wrap(module := create_module(form), shared_job)
    trainee.train_step([1, 4, 4])
    row_count = ROW_COUNT if form == "bounded" else 2
    assert sum(parameter.numel() for parameter in module.parameters()) == row_count * DIM
    assert tuple(module.weight.shape) == tuple(module.weight.grad.shape) == (row_count, DIM)
    assert repr(module) == ("Embedding(10, 3)" if form == "bounded" else "Embedding(3)")
    assert f"{module.weight}" == str(module.weight) and "requires_grad=True" in str(module.weight)
    assert f"{module.weight.data[1, 0]:.2f}" == f"{module([1])[0, 0]:.2f}"


def test_held_views_follow_training(shared_job, form):
    trainee = wrap(module := create_module(form), shared_job)
    alias, row = module.weight.data, module.weight.data[2]
    initial_row = row.clone()
    trainee.train_step()
    assert_same([row, alias[2]], [module([2])[0]] * 2)
    assert not torch.equal(row, initial_row)


def test_gradient_that_no_optimizer_clears_cannot_be_read_after_a_step(job):
    model = nn.ModuleList([Embedding(DIM), nn.Linear(1, 1)])
    optimizer = DistributedOptimizer(torch.optim.SGD(model[1].parameters()), model, job)
    for _ in range(2):
        model.zero_grad()
        model[0](IDS[:1]).sum().backward()
        assert nn.utils.clip_grad_norm_(model.parameters(), 9) == pytest.approx(DIM**0.5)
        optimizer.step()
    optimizer.zero_grad()
    model[0](IDS).sum().backward()
    with pytest.raises(RuntimeError, match=r"requires_grad_\(False\)"):
        nn.utils.clip_grad_norm_(model.parameters(), 9)


def test_gradient_for_every_id_is_rejected_unless_bounded(shared_job, form):
    trainee = wrap(create_module(form), shared_job)
    reference = create_reference(trainee.module)
    for member in trainee, reference:
        member.backward()
        member.module.weight.grad.add_(member.module.weight.data, alpha=0.1)
    if form == "unbounded":
        with pytest.raises(RuntimeError, match="weight_decay"):
            trainee.optimizer.step()
    else:
        trainee.optimizer.step()
        reference.optimizer.step()
    assert_same(read_matrix(trainee.module), read_matrix(reference.module))


def test_gradient_of_a_padding_row_that_is_not_stored_is_rejected(shared_job):
    trainee = wrap(Embedding(DIM, padding_idx=1), shared_job)
    trainee.module.weight[IDS].sum().backward()
    with pytest.raises(ValueError, match="padding_idx=1 has a gradient"):
        trainee.optimizer.step()
    assert not len(get_table(trainee))


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
def test_unwrapped_module_trains_with_a_plain_optimizer(form, optimizer_class):
    module = create_module(form)
    module.weight.data.copy_(MATRIX)
    reference = create_reference(module, optimizer_class)
    trainee = reference._replace(
        module=module, optimizer=optimizer_class(module.parameters(), 0.25)
    )
    for member in trainee, reference, trainee, reference:
        member.train_step()
    assert_same(read_matrix(copy.deepcopy(module)), read_matrix(reference.module))
