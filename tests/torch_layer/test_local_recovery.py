"""The state of an optimizer that runs on the workers survives a kill, a join and a resume."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.torch import DistributedOptimizer
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.protocol_hooks import RequestPhase
from tests.cluster import Cluster, SimulatedCrash, simulate_crash, train
from tests.torch_layer.models import assert_close, get_weights, make_reference_model, train_step
from tests.torch_layer.optimizers import (
    LOCAL_OPTIMIZERS,
    create_model,
    list_dense_parameters,
    train_reference,
)


def run_worker(job, name="stateful", epoch_count=2, faults=(), rounds=None, **options):
    """`faults` maps a step to a function that is called once, before that step."""
    model, faults = create_model(), dict(faults)
    wrapped = LOCAL_OPTIMIZERS[name](list_dense_parameters(model))
    optimizer = DistributedOptimizer(wrapped, model, job, **options)
    for batch in job.batches(48, 8 // job.num_workers, epochs=epoch_count):
        faults.pop(job.step, lambda: None)()
        train_step(model, optimizer, batch)
        if rounds is not None:
            rounds[job.step - 1] = batch
    assert not faults
    return get_weights(model)


def create_initial_reference():
    with ps.connect() as job:
        model = create_model()
        DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        return make_reference_model(model)


@pytest.mark.parametrize("name", ["stateful", "list"])
def test_resume_on_other_counts_equals_one_run(tmp_path, name):
    [expected] = train(lambda job: run_worker(job, name, 3))
    for count in 1, 2, 3:
        options = {"workers": min(count, 2), "servers": count, "checkpoint_dir": str(tmp_path)}
        results = train(lambda job, count=count: run_worker(job, name, count), **options)
    assert_close(results, [expected] * 2)


def test_resume_with_another_optimizer_is_rejected(tmp_path):
    train(lambda job: run_worker(job, "nadam", 1), checkpoint_dir=str(tmp_path))
    with pytest.raises(ps.MismatchError, match=r"'RMSprop_state_1' is not in the checkpoint"):
        train(lambda job: run_worker(job, "rmsprop"), checkpoint_dir=str(tmp_path))


@pytest.mark.parametrize("has_checkpoint", [True, False])
def test_result_after_rollback_is_bit_identical(tmp_path, has_checkpoint):
    [expected] = train(run_worker, servers=2)
    with Cluster(1, 2, checkpoint_dir=str(tmp_path)) as cluster, cluster.connect() as job:
        faults = {7: lambda: cluster.restart(1)} | ({4: job.save} if has_checkpoint else {})
        assert_close(run_worker(job, faults=faults), expected, 0)


def test_replacement_of_the_only_worker_continues_with_its_state():
    [expected] = train(run_worker)
    with Cluster() as cluster:
        with contextlib.suppress(SimulatedCrash), cluster.connect() as job:
            run_worker(job, faults={7: lambda: simulate_crash(job)})
        with cluster.connect() as job:
            assert_close(run_worker(job), expected, 0)


@pytest.mark.parametrize("crashed_rank", [0, 1])
@pytest.mark.parametrize(("name", "max_grad_norm"), [("stateful", None), ("adam", 0.1)])
def test_gradient_of_worker_lost_after_the_reduction_is_not_applied(
    crashed_rank, name, max_grad_norm, monkeypatch
):
    """Its replacement then joins the running loop."""
    monkeypatch.setitem(LOCAL_OPTIMIZERS, "adam", optim.Adam)
    all_rounds, has_replacement_joined = [{}, {}, {}], threading.Event()

    def run_script(job, rounds, faults):
        return run_worker(job, name, 4, faults, rounds, max_grad_norm=max_grad_norm)

    def crash_at_next_stage(job):
        def crash(event):
            is_stage = event.shard_index is not None and event.request.staged_push.sequence_number
            if event.phase is RequestPhase.BEFORE_SEND and is_stage:
                simulate_crash(job)

        job.probe.add_hook(crash)

    def record_join(event):
        is_sync_point = isinstance(event.request, pb.WaitAtSyncPointRequest)
        if is_sync_point and event.phase is RequestPhase.AFTER_RECEIVE:
            has_replacement_joined.set()

    def run_survivor():
        with cluster.connect(rank=1 - crashed_rank) as job:
            return run_script(job, all_rounds[0], {6: lambda: has_replacement_joined.wait(30)})

    with Cluster(2, 2) as cluster, ThreadPoolExecutor(1) as pool:
        survivor = pool.submit(run_survivor)
        with contextlib.suppress(SimulatedCrash), cluster.connect(rank=crashed_rank) as job:
            run_script(job, all_rounds[1], {3: lambda: crash_at_next_stage(job)})
        with cluster.connect(rank=crashed_rank) as job:
            job.probe.add_hook(record_join)
            results = [run_script(job, all_rounds[2], {}), survivor.result()]
    assert all(all_rounds)
    assert sum(len(batch) for rounds in all_rounds for batch in rounds.values()) == 4 * 48
    reference = create_initial_reference()
    train_reference(reference, LOCAL_OPTIMIZERS[name], all_rounds, max_grad_norm)
    assert_close(results, [get_weights(reference)] * 2)


@pytest.mark.parametrize("source_name", ["saved", "saved/export.safetensors"])
def test_warm_start_keeps_the_state_that_fits_and_typed_buffers(tmp_path, source_name):
    def run_job(width, **options):
        model = nn.ModuleList([nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(1, width)])
        model.register_buffer("count", torch.tensor(0))
        with ps.connect(**options) as job:
            optimizer = DistributedOptimizer(optim.RMSprop(model.parameters()), model, job)
            for _ in job.batches(2, 1):
                sum(parameter.sum() for parameter in model.parameters()).backward()
                model.count += 2**40 + 1
                optimizer.step()
        return [optimizer.state[layer.bias]["step"] for layer in model], model.count

    run_job(1, checkpoint_dir=tmp_path / "saved")
    export_checkpoint(tmp_path / "saved")
    step_counts, count = run_job(2, init_from=tmp_path / source_name, init_exclude=["[12].*"])
    assert step_counts == [4 if source_name == "saved" else 2, 2, 2]
    assert count == 4 * (2**40 + 1)
