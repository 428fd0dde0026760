"""Lookups share round trips, and a misprediction does not change the result."""

import pytest
import torch
from torch import nn, optim

from psstrategy.torch import DistributedOptimizer, Embedding
from tests.cluster import MODES, train
from tests.support.round_trips import record_round_trips
from tests.torch_layer.models import (
    IDS,
    SAMPLE_COUNT,
    SmallModel,
    assert_close,
    compute_loss,
    get_weights,
)

FIELD_COUNT = 6


class MultiFieldModel(nn.Module):
    def __init__(self, select_ids):
        super().__init__()
        self.tables, self.select_ids = (
            nn.ModuleList(Embedding(2) for _ in range(FIELD_COUNT)),
            select_ids,
        )

    def forward(self, inputs):
        self.lookups = [(i, ids, self.tables[i](ids)) for i, ids in self.select_ids(inputs)]
        return sum(rows.sum() for _, _, rows in self.lookups)


def select_columns(x):
    return [(i, x[:, i]) for i in range(FIELD_COUNT)]


def select_random_columns(x):
    return [(int(i), x[:, int(j)] * int(j % 2 + 1)) for i, j in torch.randint(FIELD_COUNT, (5, 2))]


@pytest.mark.parametrize(
    ("make_inputs", "select_ids", "round_trip_count"),
    [
        (torch.clone, select_columns, 1),
        (torch.clone, lambda x: [(i, x[:, i : i + 2]) for i in range(FIELD_COUNT - 1)], 1),
        (torch.clone, lambda x: select_columns(x + 1000), 1),
        (torch.clone, lambda x: [(0, x[:, 0]), (1, x), (0, x[:, 1:])], 1),
        (torch.Tensor.float, lambda x: [(i, x[:, i].long()) for i in range(FIELD_COUNT)], 1),
        (lambda x: x.T.clone(), lambda x: list(enumerate(x)), 1),
        (lambda x: {i: ids.clone() for i, ids in select_columns(x)}, lambda x: x.items(), 1),
        (torch.clone, lambda x: [(i, ids % 7 + 100) for i, ids in select_columns(x)], FIELD_COUNT),
        (torch.clone, select_random_columns, None),
    ],
)
def test_forward_pass_takes_one_round_trip_if_ids_are_predictable(
    job, make_inputs, select_ids, round_trip_count
):
    torch.manual_seed(0)
    round_trips = record_round_trips(job)
    model = MultiFieldModel(select_ids)
    optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1), model, job)
    for pass_index, batch_size in enumerate([8, 8, 5, 8, 1, 9, 9]):
        optimizer.zero_grad()
        round_trips.clear()
        total = model(make_inputs(torch.randint(40, (batch_size, FIELD_COUNT))))
        assert (
            not (pass_index and round_trip_count)
            or round_trips.count("pull rows") == round_trip_count
        )
        for i, ids, rows in model.lookups:
            assert (rows.detach().numpy() == optimizer.tables[f"tables.{i}"].pull(ids)).all()
        total.backward()
        optimizer.step()


@pytest.mark.parametrize("by_module", [False, True])
def test_prefetched_rows_return_with_push_response_and_include_the_push(by_module):
    def script(job, prefetch):
        model, round_trips = SmallModel(), record_round_trips(job)
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1), model, job)
        for batch in job.batches(SAMPLE_COUNT, 5):
            optimizer.zero_grad()
            compute_loss(model, batch).backward()
            if prefetch and (upcoming := job.upcoming_batch) is not None:
                optimizer.prefetch({model.rows: IDS[upcoming]} if by_module else IDS[upcoming])
            optimizer.step()
        return round_trips.count("pull rows"), get_weights(model)

    [(round_trip_count, prefetched_weights)] = train(lambda job: script(job, True))
    assert round_trip_count == 1
    assert_close(prefetched_weights, train(lambda job: script(job, False))[0][1], 0)


@pytest.mark.parametrize("mode", MODES)
def test_prefetching_loses_no_update(mode):
    def script(job):
        model = Embedding(1, init_std=0)
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=1), model, job)
        for batch in job.batches(20, 2, epochs=2):
            optimizer.zero_grad()
            output = model(batch)
            if job.upcoming_batch is not None:
                optimizer.prefetch(job.upcoming_batch)
            output.sum().backward()
            optimizer.step()
        return model(range(20)).flatten().tolist()

    assert train(script, mode) == [[-2] * 20]
