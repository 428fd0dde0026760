import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint, load_export
from tests.cluster import train

IDS = np.arange(12)
SGD = ps.optim.SGD(lr=0.1, weight_decay=0.5, catch_up_decay=True)
ADAM = ps.optim.Adam(lr=0.01, weight_decay=0.5, catch_up_decay=True)


def train_rows(job, optimizer, epoch_count=1):
    """Ids 10 and 11 are never pushed."""
    rows = job.sparse("rows", 3, optimizer, init_std=1)
    for batch in job.batches(10, 1, epoch_count, shuffle=False):
        job.push({rows: ps.Rows(batch, np.ones((len(batch), 3)))})
    return rows.pull(IDS)


@pytest.mark.parametrize("mode", ["sync", "half-async", "async", "geo:1"])
def test_sgd_decays_all_rows_at_every_step_in_each_mode(mode):
    (expected,) = train(lambda job: job.sparse("rows", 3, SGD, init_std=1).pull(IDS))
    for step in range(10):
        expected *= 0.95
        expected[step] -= 0.1
    (values,) = train(lambda job: train_rows(job, SGD), mode, servers=2)
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_geo_decays_by_the_mean_over_the_workers():
    def script(job):
        rows = job.sparse("rows", 1, SGD, initializer=ps.Initializer.constant(1))
        for _ in range(4):
            job.push({rows: ps.Rows([job.rank], [[0.0]])})
        job.barrier()
        return rows.pull([0, 1, 2])

    np.testing.assert_allclose(train(script, "geo:2", workers=2), 0.95**4, rtol=1e-6)


def test_geo_rejects_adaptive_decay():
    with pytest.raises(ValueError, match="'rows': in geo, catch_up_decay needs SGD or decoupled"):
        train(lambda job: train_rows(job, ADAM), "geo")


@pytest.mark.parametrize("optimizer", [SGD, ADAM], ids=["uniform", "adaptive"])
def test_resume_on_other_servers_and_export_keep_the_pending_decay(optimizer, tmp_path):
    options = {"checkpoint_dir": str(tmp_path)}
    (values,) = train(lambda job: train_rows(job, optimizer), servers=2, **options)
    export = load_export(export_checkpoint(tmp_path).path)
    np.testing.assert_array_equal(export.lookup("rows", IDS), values)
    resumed_values = train(lambda job: train_rows(job, optimizer, 2), servers=3, **options)
    np.testing.assert_array_equal(resumed_values, train(lambda job: train_rows(job, optimizer, 2)))


def test_dense_table_accepts_the_optimizer_and_decays_once():
    def script(job):
        table = job.dense("w", 1.0, SGD)
        job.push({table: 0.0})
        return table.pull().item()

    assert train(script) == [pytest.approx(0.95)]
