"""`ParameterServerStrategy`, against Lightning's own training of `nn.Embedding` in one process."""

import shutil
from pathlib import Path

import pytest

pytest.importorskip("lightning")

import torch
from lightning.pytorch.callbacks import ModelCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision

import psstrategy as ps
from psstrategy.launch import JobSpec, run_job
from psstrategy.lightning import ParameterServerStrategy
from psstrategy.lightning.worker_group import WorkerGroup
from psstrategy.runs import Run
from tests.cluster import train
from tests.lightning_layer import script
from tests.lightning_layer.script import JOB_OPTIONS, Model, make_loader, make_trainer

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def make_strategy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    strategies = []

    def make(*arguments, **options):
        strategies.append(ParameterServerStrategy(*arguments, **options))
        return strategies[-1]

    yield make
    for strategy in reversed(strategies):
        strategy.close()


def fit_reference(batch_size=4, **options):
    model, trainer = Model(torch.nn.Embedding), make_trainer(**options)
    trainer.fit(model, make_loader(batch_size), make_loader(5))
    return model, trainer


def assert_same_weights(state, expected_state):
    assert state.keys() == expected_state.keys()
    for name, value in state.items():
        torch.testing.assert_close(value.numpy(), expected_state[name].numpy(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, JOB_OPTIONS, {"val_check_interval": 2}])
def test_fit_equals_lightnings_own(options, make_strategy):
    expected_model, expected_trainer = fit_reference(**options)
    model, trainer = Model(), make_trainer(make_strategy(), **options)
    trainer.fit(model, make_loader(4), make_loader(5))
    assert_same_weights(model.state_dict(), expected_model.state_dict())
    torch.testing.assert_close(trainer.callback_metrics, expected_trainer.callback_metrics)


@pytest.mark.parametrize("optimizer_name", ["Adam", "RMSprop"])
@pytest.mark.parametrize("step_interval", [None, 7])
def test_resume_continues_with_the_same_samples_and_optimizer_state(
    optimizer_name, step_interval, make_strategy
):
    def fit(ckpt_path=None, **options):
        model = Model(optimizer_name=optimizer_name)
        if optimizer_name == "RMSprop":
            model.embedding = ps.torch.Embedding(3, optimizer=ps.optim.Adam(lr=0.1))
        trainer = make_trainer(make_strategy(), **options)
        trainer.fit(model, make_loader(4, shuffle=True), make_loader(5), ckpt_path=ckpt_path)
        return model

    callback = ModelCheckpoint("files", "{step}", save_top_k=-1, every_n_train_steps=step_interval)
    expected_model, step = fit(callbacks=[callback]), step_interval or 5
    model = fit(f"files/step={step}.ckpt")
    assert model.trained_indices == expected_model.trained_indices[{5: 19, 7: 27}[step] :]
    assert_same_weights(model.state_dict(), expected_model.state_dict())


def test_replaced_checkpoints_leave_no_job_state_and_load_without_a_job(make_strategy):
    callback = ModelCheckpoint("files", "{epoch}", save_last=True)
    model = Model()
    make_trainer(make_strategy(), callbacks=[callback]).fit(model, make_loader(4))
    job_states = sorted(path.parent.name for path in Path("files").glob("*/*"))
    assert job_states == ["epoch=2.ckpt.job", "last.ckpt.job"]
    for embedding_type in (torch.nn.Embedding, ps.torch.Embedding):
        loaded_model = Model.load_from_checkpoint("files/last.ckpt", embedding_type=embedding_type)
        assert_same_weights(loaded_model.state_dict(), model.state_dict())


def test_resume_that_would_differ_from_the_checkpoint_raises(make_strategy):
    def fit(ckpt_path=None, max_epochs=3, callbacks=(), **options):
        strategy = make_strategy(**options)
        trainer = make_trainer(strategy, max_epochs=max_epochs, callbacks=[*callbacks])
        try:
            trainer.fit(Model(), make_loader(4), ckpt_path=ckpt_path)
        finally:
            strategy.close()

    fit(None, 2, [ModelCheckpoint("files", "{epoch}", save_top_k=-1)], checkpoint_dir="saved")
    with pytest.raises(ps.JobError, match="the job is at step 10"):
        fit(checkpoint_dir="saved")
    with pytest.raises(ps.MismatchError, match="differs from that of ckpt_path"):
        fit("files/epoch=0.ckpt", checkpoint_dir="saved")
    fit("files/epoch=1.ckpt", checkpoint_dir="saved")
    shutil.rmtree("files/epoch=0.ckpt.job")
    with pytest.raises(ps.CheckpointError, match="together with the file"):
        fit("files/epoch=0.ckpt")


@pytest.mark.parametrize(
    ("options", "alternative"),
    [
        ({"devices": 2}, "psstrategy run --workers"),
        ({"sync_batchnorm": True}, "LayerNorm"),
        ({"gradient_clip_val": 1, "gradient_clip_algorithm": "value"}, "use 'norm'"),
        ({"callbacks": [StochasticWeightAveraging(0.1)]}, "AveragedModel"),
        ({"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]}, "bf16"),
    ],
)
def test_unsupported_option_names_the_alternative(options, alternative, make_strategy):
    with pytest.raises(ValueError, match=alternative):
        make_trainer(make_strategy(), **options).fit(Model(), make_loader(4))


def test_several_loaders_and_a_second_fit_raise(make_strategy):
    trainer = make_trainer(make_strategy())
    with pytest.raises(ValueError, match="several training loaders"):
        trainer.fit(Model(), [make_loader(4), make_loader(4)])
    with pytest.raises(ValueError, match="a second fit"):
        trainer.fit(Model(), make_loader(4))


def test_collectives_raise_when_a_worker_is_missing():
    def run_collectives(job):
        group = WorkerGroup(job, 2)
        assert group.broadcast_object({"rank": job.rank}, 1) == {"rank": 1}
        assert group.reduce_tensor(torch.tensor(job.rank), "mean") == 0.5
        assert group.reduce_tensor(torch.tensor(2), torch.distributed.ReduceOp.SUM) == 4
        if job.rank == 0:
            with pytest.raises(ps.JobError, match="ckpt_path"):
                group.gather_values(0)

    train(run_collectives, workers=2)


def test_two_workers_resume_a_plain_run_and_equal_one_process(make_strategy):
    """The last round has a batch of 3 for worker 0, and none for worker 1."""
    callback = ModelCheckpoint("files", "best", "val_loss", save_last=True)
    trainer = make_trainer(make_strategy(), max_epochs=1, callbacks=[callback], **JOB_OPTIONS)
    trainer.fit(Model(), make_loader(8), make_loader(5))
    outcome = run_job(JobSpec(script.__file__, ["3"], workers=2, servers=2), quiet=True)
    assert outcome.state == "finished", outcome.error
    expected_model, expected_trainer = fit_reference(8, **JOB_OPTIONS)
    expected_loss = float(expected_trainer.callback_metrics["val_loss"])
    for rank in range(2):
        result = torch.load(f"result-{rank}.pt")
        assert_same_weights(result["state"], expected_model.state_dict())
        assert result["metrics"]["val_count"] == 19
        assert result["test"][0]["val_loss"] == pytest.approx(expected_loss, abs=1e-5)
    assert Run.load(outcome.run_dir).final_metrics["val_loss"] == pytest.approx(expected_loss, 1e-4)
