"""Loaded and written rows in jobs with several workers, rollbacks and resumes."""

import pytest
import torch

from psstrategy.torch import DistributedOptimizer, Embedding
from tests.cluster import MODES, Cluster, train
from tests.torch_layer.embedding.reference import (
    ALL_IDS,
    MATRIX,
    ROW_COUNT,
    Trainee,
    assert_same,
    read_matrix,
)


def wrap_pretrained(job):
    module = Embedding.from_pretrained(MATRIX, freeze=False)
    optimizer = torch.optim.SGD(module.parameters(), lr=0.25)
    return Trainee(module, DistributedOptimizer(optimizer, module, job))


def add_one_to_each_row(job, trainee, epochs=1):
    for batch in job.batches(ROW_COUNT, ROW_COUNT // job.num_workers, epochs):
        trainee.optimizer.zero_grad()
        (-4 * trainee.module(batch).sum()).backward()
        trainee.optimizer.step()


@pytest.mark.parametrize("mode", MODES)
def test_every_worker_starts_from_the_pretrained_rows(mode):
    results = train(lambda job: wrap_pretrained(job).module(ALL_IDS), mode, workers=2, servers=2)
    assert_same(results, [MATRIX, MATRIX])


def test_resume_keeps_the_trained_rows_and_rejects_a_later_load(tmp_path):
    def train_rows(job):
        add_one_to_each_row(job, wrap_pretrained(job))

    def resume(job):
        trainee = wrap_pretrained(job)
        assert_same(read_matrix(trainee.module), MATRIX + 1)
        trainee.module.load_state_dict({"weight": MATRIX})
        with pytest.raises(ValueError, match="the job resumed at step 1"):
            trainee.optimizer.step()

    train(train_rows, checkpoint_dir=str(tmp_path))
    train(resume, servers=2, checkpoint_dir=str(tmp_path))


def test_loaded_rows_survive_a_barrier_but_cannot_overwrite_other_workers_training():
    def script(job):
        trainee = wrap_pretrained(job)
        best_state = trainee.module.state_dict()
        job.barrier()
        add_one_to_each_row(job, trainee)
        trainee.module.load_state_dict(best_state)
        job.barrier()
        assert_same(trainee.module(ALL_IDS), MATRIX)
        with pytest.raises(ValueError, match="other workers train the same rows"):
            trainee.optimizer.step()
        trainee.optimizer.pull()
        assert_same(trainee.module(ALL_IDS), MATRIX + 0.5)

    train(script, workers=2)


@pytest.mark.parametrize("failed_step", [1, 3])
def test_writes_before_and_inside_a_loop_survive_a_rollback(tmp_path, failed_step):
    def run_loop(trainee, batches, inject_fault):
        trainee.module.weight.data[[1, 7]] = 2
        for batch in batches:
            inject_fault()
            trainee.train_step(batch.tolist())
            trainee.module.weight.data[batch] = trainee.module.weight.data[batch].clamp(-0.5, 0.5)
        return read_matrix(trainee.module)

    module = torch.nn.Embedding.from_pretrained(MATRIX.clone(), freeze=False)
    reference = Trainee(module, torch.optim.SGD(module.parameters(), lr=0.25))
    expected = run_loop(reference, ALL_IDS.split(2), lambda: None)
    with Cluster(servers=2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        faults = {failed_step: lambda: cluster.restart(1)}
        actual = run_loop(
            wrap_pretrained(job),
            job.batches(ROW_COUNT, 2, shuffle=False),
            lambda: faults.pop(job.step, lambda: None)(),
        )
    assert not faults
    assert_same(actual, expected)
