import inspect
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from psstrategy import optim
from psstrategy.tables import DenseSpec

OPTIMIZER_CLASSES = [
    optim.SGD,
    optim.Adagrad,
    optim.RowWiseAdagrad,
    optim.Adam,
    optim.AdamW,
    optim.Ftrl,
]


def get_packed_lr(optimizer, step=0):
    return np.frombuffer(optimizer.pack_hyperparameters(step))[0]


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_assigned_lr_is_packed_for_the_next_push(optimizer_class):
    optimizer = optimizer_class(lr=0.5)
    assert len(optimizer.pack_hyperparameters(0)) == 8 * optim.HYPERPARAMETER_COUNT
    assert get_packed_lr(optimizer) == 0.5
    optimizer.lr = np.float32(0.25)
    assert get_packed_lr(optimizer) == 0.25
    optimizer.lr = lambda step: step + 1
    assert [get_packed_lr(optimizer, step) for step in (0, 3)] == [1, 4]


@pytest.mark.parametrize("optimizer_class", OPTIMIZER_CLASSES)
def test_optimizer_is_picklable_and_state_layout_is_json_serializable(optimizer_class):
    optimizer = optimizer_class(lr=optim.LinearWarmup(optim.CosineDecay(0.1, 10), 2))
    unpickled = pickle.loads(pickle.dumps(optimizer))
    assert (unpickled.pack_hyperparameters(5), repr(unpickled)) == (
        optimizer.pack_hyperparameters(5),
        repr(optimizer),
    )
    assert json.loads(json.dumps(optimizer.get_state_layout())) == unpickled.get_state_layout()


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "Adam", "AdamW"])
def test_arguments_have_the_names_order_and_defaults_of_pytorch(name):
    torch = pytest.importorskip("torch")
    torch_parameters = inspect.signature(getattr(torch.optim, name)).parameters
    parameters = inspect.signature(getattr(optim, name)).parameters
    torch_only_names = {"params", "foreach", "fused", "capturable", "differentiable"}
    expected = [
        (parameter_name, parameter.default)
        for parameter_name, parameter in torch_parameters.items()
        if parameter_name not in torch_only_names
    ]
    assert [
        (parameter_name, parameter.default) for parameter_name, parameter in parameters.items()
    ][: len(expected)] == expected


@pytest.mark.parametrize(
    ("optimizer_class", "arguments", "error_type", "message"),
    [
        (optim.SGD, {"lr": -1}, ValueError, "SGD: lr"),
        (optim.SGD, {"lr": float("nan")}, ValueError, "SGD: lr"),
        (optim.SGD, {"lr": 1e300}, ValueError, "finite"),
        (optim.SGD, {"lr": "0.1"}, TypeError, "must be a number"),
        (optim.SGD, {"nesterov": True}, ValueError, "requires momentum > 0"),
        (optim.Adam, {"betas": (0.9, 1)}, ValueError, r"betas\[1\]"),
        (optim.Adam, {"betas": 0.9}, TypeError, "pair"),
        (optim.AdamW, {"amsgrad": "no"}, TypeError, "True or False"),
        (optim.Ftrl, {"l1": -1}, ValueError, "Ftrl: l1"),
    ],
)
def test_invalid_argument_error_names_the_argument(optimizer_class, arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        optimizer_class(**arguments)


@pytest.mark.parametrize(
    ("optimizer", "name", "value", "error_type"),
    [
        (optim.SGD(), "momentum", 0.9, ValueError),
        (optim.SGD(momentum=0.9, nesterov=True), "dampening", 0.1, ValueError),
        (optim.Adam(), "amsgrad", True, ValueError),
        (optim.Adagrad(), "initial_accumulator_value", 1, ValueError),
        (optim.Adam(), "lr", -1, ValueError),
        (optim.Adam(), "learning_rate", 1, AttributeError),
    ],
)
def test_rejected_assignment_leaves_the_optimizer_unchanged(optimizer, name, value, error_type):
    original_state = repr(optimizer), optimizer.pack_hyperparameters(0)
    with pytest.raises(error_type, match=name):
        setattr(optimizer, name, value)
    assert (repr(optimizer), optimizer.pack_hyperparameters(0)) == original_state


def test_invalid_scheduled_lr_error_names_the_step():
    with pytest.raises(ValueError, match="step 3"):
        optim.SGD(lambda step: 2.0 - step).pack_hyperparameters(3)


def test_only_row_wise_adagrad_rejects_dense_tables():
    DenseSpec("w", (1,), optim.Adagrad().get_state_layout())
    with pytest.raises(ValueError, match="sparse tables"):
        DenseSpec("w", (1,), optim.RowWiseAdagrad().get_state_layout())


@pytest.mark.parametrize(
    ("schedule", "expected_lrs"),
    [
        (optim.StepDecay(1, 2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (optim.ExponentialDecay(1, 0.5), [1, 0.5, 0.25]),
        (optim.CosineDecay(3, 2, min_lr=1), [3, 2, 1, 1, 1]),
        (optim.LinearWarmup(1, 4), [0.25, 0.5, 0.75, 1, 1]),
        (optim.LinearWarmup(optim.ExponentialDecay(1, 0.5), 2), [0.5, 1, 1, 0.5]),
    ],
)
def test_schedule_matches_its_closed_form(schedule, expected_lrs):
    assert [schedule(step) for step in range(len(expected_lrs))] == pytest.approx(expected_lrs)


def test_schedule_with_zero_steps_is_rejected():
    with pytest.raises(ValueError, match="CosineDecay: steps"):
        optim.CosineDecay(0.1, 0)


def test_import_does_not_load_numba():
    modules = "psstrategy.optim, psstrategy.tables, psstrategy.ids"
    script = f"import sys, {modules}; sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
