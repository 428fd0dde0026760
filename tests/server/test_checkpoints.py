import contextlib
import json
import shutil
import threading

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint
from psstrategy.tables import SparseShard, SparseSnapshot
from tests.cluster import MODES, Cluster, Counter, strategy, train
from tests.support.polling import wait_until


def create_adam_script(step_count):
    def script(job):
        weight = job.dense("w", np.ones(30_000), ps.optim.Adam(lr=0.1))
        rows = job.sparse("rows", 2, ps.optim.Adam(lr=0.1))
        for _ in range(step_count):
            ids = np.arange(6) * job.step
            job.push({weight: weight.pull() ** 2, rows: ps.Rows(ids, rows.pull(ids) + 1)})
        return np.r_[weight.pull(), rows.pull(np.arange(100)).ravel(), len(rows)]

    return script


def test_resume_on_another_server_count_equals_an_uninterrupted_job(checkpoint_options):
    train(create_adam_script(10), servers=3, **checkpoint_options)
    resumed = train(create_adam_script(10), "half-async", servers=2, **checkpoint_options)
    np.testing.assert_array_equal(resumed, train(create_adam_script(20)))


def test_save_includes_a_queued_push(checkpoint_options, tmp_path):
    with Cluster(**checkpoint_options) as cluster, cluster.connect("async") as job:
        job.push({job.sparse("rows", 1, ps.optim.SGD(lr=1), 0): ps.Rows([5], [[2.0]])})
        job.save()
        export_checkpoint(
            checkpoint_options["checkpoint_dir"], path := tmp_path / "model.safetensors"
        )
        assert ps.load_export(path).lookup("rows", [5]) == -2


@pytest.mark.parametrize("mode", ["sync", "async", "half-async"])
def test_tables_ledger_and_tracked_state_are_consistent_in_each_checkpoint(
    mode, checkpoint_options, monkeypatch
):
    published, publish = [], CheckpointDirectory.publish

    def publish_and_export(self, *arguments, **keywords):
        manifest = publish(self, *arguments, **keywords)
        export_checkpoint(
            checkpoint_options["checkpoint_dir"], path := f"{self}/{manifest.name}.safetensors"
        )
        published.append((manifest.job, ps.load_export(path)))
        return manifest

    def script(job):
        weight = job.dense("w", np.zeros(20_000), ps.optim.SGD(lr=1))
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        job.track("samples", sample_counter := Counter())
        for batch in job.batches(900, 3):
            job.push({weight: -np.ones(20_000), rows: ps.Rows(batch, -np.ones((3, 1)))})
            sample_counter.value += 3

    monkeypatch.setattr(CheckpointDirectory, "publish", publish_and_export)
    train(script, mode, workers=3, servers=2, checkpoint_every=0.01, **checkpoint_options)
    assert len(published) > 2
    for record, model in published:
        if not record["step"]:
            continue
        edges = record["loop"]["covered"]
        states = map(json.loads, record["tracked"].values())
        tracked_count = sum(state["samples"]["value"] for state in states)
        assert np.round(model.dense["w"]).tolist() == [record["step"]] * 20_000
        row_count = np.count_nonzero(model.lookup("rows", np.arange(900)))
        assert row_count == tracked_count == record["samples"] == sum(edges[1::2]) - sum(edges[::2])


@pytest.mark.parametrize("mode", MODES)
def test_loop_resumes_with_another_worker_count_and_batch_size(mode, checkpoint_options):
    def script(job):
        sample_indices = []
        job.track("loops", loop_counter := Counter())
        for loop_index in range(3):
            for batch in job.batches(50, batch_size, seed=loop_index):
                if loop_index == 1 and len(sample_indices) > max_sample_count:
                    return sample_indices, loop_counter.value
                job.push({})
                sample_indices += (batch + 50 * loop_index).tolist()
            loop_counter.value += 1
            job.barrier()
        return sample_indices, loop_counter.value

    batch_size, max_sample_count = 7, 60
    ((first, _),) = train(script, **checkpoint_options)
    batch_size, max_sample_count = 3, 999
    (second, loop_count), (third, _) = train(
        script, mode, workers=2, servers=2, **checkpoint_options
    )
    assert sorted(first + second + third) == list(range(150))
    assert loop_count == 3
    with pytest.raises(ps.MismatchError, match="trained nothing"):
        train(script, **checkpoint_options)


@pytest.mark.parametrize(
    ("size_per_table", "difference"),
    [
        ({"a": 3, "b": 2}, r"'a'.*checkpoint.*shape is \(3,\), not \(2,\)"),
        ({"a": 2, "c": 2}, "'c' is not in the checkpoint"),
        ({"a": 2}, "the checkpoint has table 'b'"),
    ],
)
def test_different_model_is_rejected_with_the_difference(
    size_per_table, difference, checkpoint_options
):
    def run_job(sizes):
        with ps.connect(**checkpoint_options) as job:
            job.push(
                {
                    job.dense(name, np.zeros(size), ps.optim.SGD()): np.ones(size)
                    for name, size in sizes.items()
                }
            )

    run_job({"a": 2, "b": 2})
    with pytest.raises(ps.MismatchError, match=difference):
        run_job(size_per_table)
    run_job({"a": 2, "b": 2})


def test_corrupt_checkpoint_is_reported_and_the_previous_is_restored(
    checkpoint_options, tmp_path, caplog
):
    def run_step():
        with ps.connect(**checkpoint_options) as job:
            job.push({(weight := job.dense("w", np.zeros(500), ps.optim.SGD(lr=1))): np.ones(500)})
            return weight.pull()[0]

    def corrupt_file(checkpoint):
        with next(checkpoint.glob("*.safetensors")).open("r+b") as file:
            file.seek(-100, 2)
            file.write(b"broken")

    assert (run_step(), run_step()) == (-1, -2)
    corrupt_file(latest := max((tmp_path / "saved").glob("checkpoint-*")))
    assert run_step() == -2
    assert f"checkpoint {latest.name} is corrupt" in caplog.text
    for checkpoint in (tmp_path / "saved").glob("checkpoint-*"):
        corrupt_file(checkpoint)
    with pytest.raises(ps.CheckpointError, match="no checkpoint in"):
        run_step()


def test_checkpoint_after_a_failed_one_has_all_rows(checkpoint_options, monkeypatch):
    def fail_to_publish(*_, **__):
        raise ps.CheckpointError("No space left on device")

    with ps.connect(**checkpoint_options) as job:
        rows = job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)
        for step in range(3):
            job.push(
                {rows: ps.Rows(np.arange(1000) * (step == 0) + 2000 * step, np.ones((1000, 1)))}
            )
            with monkeypatch.context() as patch, contextlib.ExitStack() as stack:
                if step == 1:
                    patch.setattr(CheckpointDirectory, "publish", fail_to_publish)
                    stack.enter_context(pytest.raises(ps.CheckpointError, match="No space"))
                job.save()
    with ps.connect(**checkpoint_options) as job:
        assert len(job.sparse("rows", 1, ps.optim.SGD(lr=1), init_std=0)) == 1002


def test_worker_can_save_while_the_others_wait_for_its_push(checkpoint_options):
    has_saved = threading.Event()

    def script(job):
        job.track("steps", step_counter := Counter())
        for _ in range(4):
            job.push({})
            step_counter.value += 1
            if job.rank == 0 and step_counter.value == 2:
                job.save()
                has_saved.set()
        return has_saved.is_set()

    assert train(script, workers=2, servers=2, **checkpoint_options) == [True, True]


def test_unshared_checkpoint_directory_is_rejected_at_start(tmp_path):
    with Cluster(servers=2, checkpoint_dir=str(tmp_path / "a")) as cluster:
        cluster.options["checkpoint_dir"] = str(tmp_path / "b")
        cluster.restart(1)
        with pytest.raises(ps.CheckpointError, match="server 1 does not see"):
            cluster.connect()


def test_second_job_in_a_directory_is_refused_until_the_first_ends(checkpoint_options, tmp_path):
    with ps.connect(**checkpoint_options) as job:
        job.push({job.dense("w", 0.0, ps.optim.SGD(lr=1)): 1.0})
        with pytest.raises(ps.CheckpointError, match="is in use by another job"):
            ps.connect(**checkpoint_options)
    assert not list((tmp_path / "saved").glob(".owner-*"))
    with ps.connect(**checkpoint_options) as job:
        assert job.dense("w", 0.0, ps.optim.SGD(lr=1)).pull() == -1


def test_unrecognized_directory_entry_is_reported_as_an_event(tmp_path):
    (tmp_path / "notes.txt").touch()
    with Cluster(checkpoint_dir=str(tmp_path)) as cluster, cluster.connect():
        event = cluster.poll()["events"][0]
    assert event["kind"] == "checkpoint_unrecognized"
    assert "notes.txt" in event["message"]


def test_every_server_retries_storage_errors_until_rpc_deadline(checkpoint_options, monkeypatch):
    timeout_per_directory = {}
    monkeypatch.setattr(
        CheckpointDirectory,
        "set_timeout",
        lambda directory, seconds: timeout_per_directory.update({directory: seconds}),
    )
    train(lambda job: None, strategy(rpc_timeout_seconds=41), servers=2, **checkpoint_options)
    assert len(timeout_per_directory) >= 2
    assert set(timeout_per_directory.values()) == {41}


def test_tables_whose_export_names_collide_are_refused():
    with ps.connect() as job:
        job.sparse("items", 2, ps.optim.SGD())
        with pytest.raises(ValueError, match=r"both be exported as tensor 'items\.ids'"):
            job.dense("items.ids", 0.0, ps.optim.SGD())
        assert job.dense("other", 1.0, ps.optim.SGD()).pull() == 1


def test_non_finite_periodic_checkpoint_fails_the_job(checkpoint_options):
    failure = pytest.raises(ps.CheckpointError, match="infinite values in table 'w'")
    with Cluster(checkpoint_every=0.01, **checkpoint_options) as cluster:
        with failure, cluster.connect() as job:
            weight = job.dense("w", -(2.0**127), ps.optim.SGD(lr=1))
            job.push({weight: 2.0**127})
            wait_until(lambda: cluster.poll()["status"]["state"] == "failed")
            job.push({weight: 0.0})
        assert "was not saved" in cluster.poll()["status"]["error"]


def test_snapshot_rows_are_read_on_the_thread_that_updates_them(checkpoint_options, monkeypatch):
    def record_thread(method_name, owner):
        method = getattr(owner, method_name)

        def call_and_record(*arguments):
            threads_per_method.setdefault(method_name, set()).add(threading.current_thread())
            return method(*arguments)

        monkeypatch.setattr(owner, method_name, call_and_record)

    threads_per_method = {}
    record_thread("pop_chunk", SparseSnapshot)
    record_thread("apply_gradients", SparseShard)
    with ps.connect(**checkpoint_options) as job:
        job.push({job.sparse("rows", 1, ps.optim.SGD()): ps.Rows([5], [[2.0]])})
    assert threads_per_method["pop_chunk"] == threads_per_method["apply_gradients"]


def test_rows_saved_while_async_workers_insert_have_their_optimizer_state(
    checkpoint_options, tmp_path
):
    def script(job):
        rows = job.sparse("rows", 1, ps.optim.Adagrad(lr=1), init_std=0)
        for step in range(60):
            job.push({rows: ps.Rows(np.arange(step + 1) * 3 + job.rank, np.ones((step + 1, 1)))})
            if (job.rank, step) == (0, 30):
                job.save()
                shutil.copytree(checkpoint_options["checkpoint_dir"], tmp_path / "copy")
        job.barrier()  # Otherwise a worker that leaves would save during the copy.

    def push_once_more(job):
        job.allow_repeats()
        rows = job.sparse("rows", 1, ps.optim.Adagrad(lr=1), init_std=0)
        before = rows.pull(ids := np.arange(180))
        job.push({rows: ps.Rows(ids, np.ones((180, 1)))})
        return before.ravel(), rows.pull(ids).ravel()

    train(script, "async", workers=3, servers=2, **checkpoint_options)
    [(before, after)] = train(push_once_more, checkpoint_dir=str(tmp_path / "copy"))
    trajectory = -np.cumsum([0, *np.arange(1, 62) ** -0.5])  # A row's value after each push.
    push_counts = np.abs(before[:, None] - trajectory).argmin(axis=1)
    assert push_counts[0] == 31
    np.testing.assert_allclose(
        [before, after], [trajectory[push_counts], trajectory[push_counts + 1]], atol=1e-4
    )
