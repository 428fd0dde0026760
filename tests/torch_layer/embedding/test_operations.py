"""Each operation gives the result of `nn.Embedding`, or raises and names an alternative."""

import pytest
import torch

from tests.torch_layer.embedding import operations
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    MATRIX,
    assert_same,
    create_module,
    create_reference,
    get_table,
    read_matrix,
    wrap,
)

ALTERNATIVES = "weight_decay|iter_rows|init_std|weight.grad\\[ids\\]"
WRITES = (
    operations.WRITES_TO_ANY_TABLE
    | operations.WRITES_TO_BOUNDED_TABLE
    | operations.WRITES_TO_BOUNDED_OR_UNWRAPPED_TABLE
)
READS = operations.READS_OF_ANY_TABLE | operations.READS_OF_BOUNDED_TABLE
GRADIENT_OPERATIONS = (
    operations.GRADIENT_OPERATIONS_ON_ANY_TABLE | operations.GRADIENT_OPERATIONS_ON_BOUNDED_TABLE
)


def create_trained_pair(form, job):
    """Adagrad's state shows whether a write has reset it."""
    trainee = wrap(create_module(form), job, torch.optim.Adagrad)
    pair = trainee, create_reference(trainee.module, torch.optim.Adagrad)
    for member in pair:
        member.train_step()
    return pair


def assert_same_after_step(trainee, reference):
    trainee.optimizer.step()
    reference.optimizer.step()
    assert_same(torch.from_numpy(get_table(trainee).pull(ALL_IDS)), read_matrix(reference.module))


def run_write(name, module):
    with torch.no_grad():
        WRITES[name](module)


@pytest.mark.parametrize("name", WRITES)
def test_write_before_wrapping_reaches_the_servers(shared_job, form, name):
    module = create_module(form)
    module.weight.data.copy_(MATRIX.cos())
    reference = create_reference(module)
    if form == "unbounded" and name in operations.WRITES_TO_BOUNDED_TABLE:
        with pytest.raises(RuntimeError, match=ALTERNATIVES):
            run_write(name, module)
    else:
        run_write(name, module)
        run_write(name, reference.module)
    assert_same(read_matrix(module), read_matrix(reference.module))
    trainee = wrap(module, shared_job)
    trainee.backward()
    reference.backward()
    assert_same_after_step(trainee, reference)


@pytest.mark.parametrize("name", WRITES)
def test_write_after_wrapping_is_visible_at_once_and_committed_by_the_step(shared_job, form, name):
    trainee, reference = create_trained_pair(form, shared_job)
    if form == "unbounded" and name not in operations.WRITES_TO_ANY_TABLE:
        with pytest.raises(RuntimeError, match=ALTERNATIVES):
            run_write(name, trainee.module)
    else:
        run_write(name, trainee.module)
        run_write(name, reference.module)
    assert_same(trainee.module(ALL_IDS), reference.module(ALL_IDS))
    trainee.backward(range(10))
    reference.backward(range(10))
    assert_same_after_step(trainee, reference)


@pytest.mark.parametrize("name", READS)
def test_read_gives_the_same_values_and_gradients(shared_job, form, name):
    trainee, reference = create_trained_pair(form, shared_job)
    if form == "unbounded" and name in operations.READS_OF_BOUNDED_TABLE:
        with pytest.raises(RuntimeError, match=ALTERNATIVES):
            READS[name](trainee.module)
        return
    results = [READS[name](member.module) for member in (trainee, reference)]
    assert_same(*results)
    if getattr(results[1], "requires_grad", False):
        for result in results:
            result.cos().sum().backward()
    assert_same_after_step(trainee, reference)


@pytest.mark.parametrize("name", GRADIENT_OPERATIONS)
def test_gradient_is_indexed_by_id(shared_job, form, name):
    trainee, reference = create_trained_pair(form, shared_job)
    operation = GRADIENT_OPERATIONS[name]
    if form == "unbounded" and name in operations.GRADIENT_OPERATIONS_ON_BOUNDED_TABLE:
        with pytest.raises((RuntimeError, ValueError), match=ALTERNATIVES):
            operation(trainee.module)
    else:
        assert_same(operation(trainee.module), operation(reference.module))
    trainee.backward([0, 2])
    reference.backward([0, 2])
    assert_same_after_step(trainee, reference)
