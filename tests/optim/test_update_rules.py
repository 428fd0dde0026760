import numpy as np
import pytest

from psstrategy import optim
from tests.tables.drivers import make_dense_store, make_sparse_shard, pull_rows, sample_normal

OPTIMIZER_CASES = [
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1, "maximize": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3}),
    ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "weight_decay": 0.1, "initial_accumulator_value": 2, "eps": 0.1}),
    ("Adam", {}),
    ("Adam", {"betas": (0.3, 0.5), "eps": 0.1, "weight_decay": 0.1, "amsgrad": True}),
    ("Adam", {"betas": (0.0, 0.0), "maximize": True}),
    ("AdamW", {}),
    ("AdamW", {"weight_decay": 0.3, "amsgrad": True, "maximize": True}),
]
SCHEDULE = optim.ExponentialDecay(0.05, 0.9)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(("name", "arguments"), OPTIMIZER_CASES)
def test_dense_steps_match_pytorch(torch, name, arguments):
    rng = np.random.default_rng(0)
    optimizer = getattr(optim, name)(SCHEDULE, **arguments)
    sizes = [1, 8, 16, 37]
    _, selection = make_dense_store(*[(size, optimizer) for size in sizes])
    out = sample_normal(rng, sum(sizes))
    selection.write(out)
    weights = torch.tensor(out, requires_grad=True)
    torch_optimizer = getattr(torch.optim, name)([weights], **arguments)
    for step in range(25):
        gradient = sample_normal(rng, sum(sizes))
        selection.apply_gradient(gradient, optimizer.pack_hyperparameters(step) * len(sizes), out)
        weights.grad, torch_optimizer.param_groups[0]["lr"] = torch.tensor(gradient), SCHEDULE(step)
        torch_optimizer.step()
        np.testing.assert_allclose(out, weights.detach(), atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("dim", [1, 8, 21])
@pytest.mark.parametrize(
    ("name", "torch_name", "arguments"),
    [
        ("SGD", "SGD", {}),
        ("Adagrad", "Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
        ("Adam", "SparseAdam", {}),
        ("Adam", "SparseAdam", {"eps": 0.1, "maximize": True}),
    ],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_lazy_steps_match_pytorch_on_sparse_gradients(torch, dim, name, torch_name, arguments):
    rng = np.random.default_rng(0)
    optimizer = getattr(optim, name)(0.05, **arguments)
    table = make_sparse_shard(dim, optimizer, init_std=1)
    weights = torch.tensor(pull_rows(table, range(20)), requires_grad=True)
    torch_optimizer = getattr(torch.optim, torch_name)([weights], 0.05, **arguments)
    for step in range(25):
        ids = rng.choice(20, step % 7, replace=False)
        gradients = sample_normal(rng, len(ids), dim)
        table.apply_gradients(ids, gradients, optimizer.pack_hyperparameters(step))
        weights.grad = torch.sparse_coo_tensor(ids[None], gradients, (20, dim))
        torch_optimizer.step()
    np.testing.assert_allclose(pull_rows(table, range(20)), weights.detach(), atol=2e-6)


@pytest.mark.parametrize(("name", "arguments"), OPTIMIZER_CASES)
def test_rows_updated_at_every_step_match_a_dense_table(name, arguments):
    rng = np.random.default_rng(0)
    arguments = arguments | ({"eps": 0} if name.startswith("Adam") else {})
    optimizer = getattr(optim, name)(0.05, **arguments)
    table, (_, selection) = make_sparse_shard(5, optimizer), make_dense_store((15, optimizer))
    selection.write(out := pull_rows(table, range(3)))
    for step in range(10):
        gradients = sample_normal(rng, 3, 5)
        table.apply_gradients(np.arange(3), gradients, optimizer.pack_hyperparameters(step))
        selection.apply_gradient(gradients, optimizer.pack_hyperparameters(step), out)
    np.testing.assert_allclose(pull_rows(table, range(3)), out, atol=1e-6)


def test_row_wise_adagrad_accumulates_the_mean_square_of_each_row():
    rng = np.random.default_rng(0)
    optimizer = optim.RowWiseAdagrad(0.1, weight_decay=0.2, initial_accumulator_value=0.5)
    table = make_sparse_shard(19, optimizer)
    weights, accumulators = pull_rows(table, range(4)).astype(float), np.full((4, 1), 0.5)
    for step in range(10):
        gradients = sample_normal(rng, 4, 19)
        table.apply_gradients(np.arange(4), gradients, optimizer.pack_hyperparameters(step))
        decayed_gradients = gradients + 0.2 * weights
        accumulators += np.mean(decayed_gradients**2, axis=1, keepdims=True)
        weights -= 0.1 * decayed_gradients / np.sqrt(accumulators)
    assert table.width == 20
    np.testing.assert_allclose(pull_rows(table, range(4)), weights, atol=1e-6)


def test_ftrl_follows_the_published_algorithm():
    rng = np.random.default_rng(0)
    alpha, l1, l2, beta = 0.3, 2.0, 0.5, 0.7
    optimizer = optim.Ftrl(alpha, l1, l2, beta, initial_accumulator_value=0.1)
    table = make_sparse_shard(9, optimizer, init_std=0)
    weights, linear_term, accumulator = np.zeros((3, 4, 9)) + np.reshape([0, 0, 0.1], (3, 1, 1))
    for step in range(15):
        gradients = sample_normal(rng, 4, 9)
        table.apply_gradients(np.arange(4), gradients, optimizer.pack_hyperparameters(step))
        sigma = (np.sqrt(accumulator + gradients**2) - np.sqrt(accumulator)) / alpha
        linear_term += gradients - sigma * weights
        accumulator += gradients**2
        denominator = (beta + np.sqrt(accumulator)) / alpha + l2
        weights = -(linear_term - np.sign(linear_term) * l1) / denominator
        weights[abs(linear_term) <= l1] = 0
    actual_weights = pull_rows(table, range(4))
    np.testing.assert_allclose(actual_weights, weights, atol=1e-6)
    assert 0 < (actual_weights == 0).sum() == (weights == 0).sum() < weights.size


@pytest.mark.parametrize(
    "optimizer",
    [
        optim.Adagrad(eps=0),
        optim.Adam(eps=0),
        optim.RowWiseAdagrad(100, eps=0),
        optim.Ftrl(0, beta=0),
    ],
)
def test_zero_gradient_produces_no_nan(optimizer):
    table = make_sparse_shard(3, optimizer, init_std=0)
    table.apply_gradients(
        np.arange(2), np.zeros((2, 3), np.float32), optimizer.pack_hyperparameters(0)
    )
    assert not pull_rows(table, range(2)).any()
