"""Random sequences of operations keep an embedding equal to `nn.Embedding`.

An operation may instead raise one of psstrategy's errors, and must then have changed nothing.
"""

import copy
import traceback
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import psstrategy as ps
from psstrategy.torch import Embedding, EmbeddingBag
from tests.torch_layer.embedding import operations
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    FORMS,
    ROW_COUNT,
    Trainee,
    create_module,
    create_reference,
    read_matrix,
    wrap,
)
from tests.torch_layer.embedding.test_operations import GRADIENT_OPERATIONS, READS, WRITES

PACKAGE_DIRECTORY = Path(ps.__file__).parent
ID_LISTS = st.lists(st.integers(0, ROW_COUNT - 1), min_size=1, max_size=5)
# Rounding differences in a near-zero gradient would change its sign.
STABLE_GRADIENT_OPERATIONS = sorted(GRADIENT_OPERATIONS.keys() - {"sign_"})
ACTIONS = st.one_of(
    st.tuples(st.just("write"), st.sampled_from(sorted(WRITES))),
    st.tuples(st.just("read"), st.sampled_from(sorted(READS))),
    st.tuples(st.just("change_gradient"), st.sampled_from(STABLE_GRADIENT_OPERATIONS)),
    st.tuples(st.just("backward"), ID_LISTS),
    st.tuples(st.just("step"), st.booleans()),
    st.tuples(st.just("set_requires_grad"), st.booleans()),
    st.tuples(st.sampled_from(["save", "load", "average", "move_to_new_table"]), st.none()),
)


def create_adagrad(parameters, lr):
    """Without weight decay its dense update equals a lazy one, and it has state to lose."""
    return torch.optim.Adagrad(parameters, lr, initial_accumulator_value=0.1)


class Subject:
    """One side of the comparison. Its methods are the actions."""

    def __init__(self, trainee, create_trainee):
        self._trainee, self._create_trainee = trainee, create_trainee
        self.save(None)

    @property
    def module(self):
        return self._trainee.module

    def write(self, name):
        with torch.no_grad():
            WRITES[name](self.module)

    def read(self, name):
        result = READS[name](self.module)
        if getattr(result, "requires_grad", False):
            (result.tanh().sum() / 4).backward()
        return result

    def change_gradient(self, name):
        has_gradient = self.module.weight.grad is not None
        return GRADIENT_OPERATIONS[name](self.module) if has_gradient else None

    def backward(self, ids):
        if self.module.weight.requires_grad:
            self._trainee.backward(ids)

    def step(self, clears_gradient):
        self._trainee.optimizer.step()
        if clears_gradient:
            self._trainee.optimizer.zero_grad()

    def set_requires_grad(self, requires_grad):
        self.module.requires_grad_(requires_grad)

    def save(self, _):
        self.snapshot = copy.deepcopy(self.module)
        self._state = operations.save_and_load(self.module.state_dict())

    def load(self, _):
        self.module.load_state_dict(self._state)

    def average(self, _):
        self.snapshot.weight.data.lerp_(self.module.weight.data, 0.25)

    def move_to_new_table(self, _):
        self._trainee = self._create_trainee(copy.deepcopy(self.module))

    def commit(self, _):
        self._trainee.optimizer.zero_grad()
        self._trainee.optimizer.step()
        if isinstance(self.module, Embedding | EmbeddingBag):
            self._trainee.optimizer.pull()  # Discards any write that is not on the servers.


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*requires_grad=True")
@settings(
    max_examples=25,
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],  # Shrinking declares a table per attempt, and takes minutes.
    suppress_health_check=list(HealthCheck),
)
@given(
    table_form=st.sampled_from(FORMS),
    module_class=st.sampled_from([Embedding, EmbeddingBag]),
    padding_idx=st.sampled_from([None, 0, 2]),
    actions=st.lists(ACTIONS, min_size=15, max_size=30),
)
def test_any_sequence_matches_pytorch_or_raises(
    shared_job, table_form, module_class, padding_idx, actions
):
    def wrap_module(module):
        (trainee := wrap(module, shared_job, create_adagrad)).optimizer.step()
        return trainee

    torch.manual_seed(0)
    trainee = wrap_module(create_module(table_form, module_class, padding_idx=padding_idx))
    subject = Subject(trainee, wrap_module)
    reference = Subject(
        create_reference(trainee.module, create_adagrad),
        lambda module: Trainee(module, create_adagrad(module.parameters(), 0.25)),
    )
    for name, argument in [*actions, ("commit", None)]:
        try:
            result = getattr(subject, name)(argument)
        except (RuntimeError, ValueError) as error:
            origin = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
            assert origin.is_relative_to(PACKAGE_DIRECTORY), error
            assert table_form == "unbounded", error
        else:
            assert_close(result, getattr(reference, name)(argument))
        assert_close(subject.module(ALL_IDS[:, None]), reference.module(ALL_IDS[:, None]))
        assert_close(read_matrix(subject.snapshot), read_matrix(reference.snapshot))
