"""A poll's keys reach status.json and run records, so they must not change."""

import math

import numpy as np

import psstrategy as ps
from tests.cluster import Cluster

STATUS_KEYS = (
    "generation first_step step samples loss mode fold batch_size noise_scale cores total_samples "
    "done_samples fraction_done checkpoint servers workers state error strategy"
)
SERVER_KEYS = (
    "index address pid host state memory_bytes peak_memory_bytes busy_seconds stalled_seconds "
    "cpu_seconds cores gradient bytes_in bytes_out tables"
)
WORKER_KEYS = "rank pid host state waiting_at waiting_for steps samples peak_memory_bytes seconds"
TIMING_KEYS = (
    "steps samples data compute transfer wait bytes batch_size fold cpu time rank workers servers "
    "nodes gradient_sqr gradient_variance"
)


def test_status_before_first_worker_has_every_key():
    with Cluster() as cluster:
        status = cluster.poll()["status"]
    assert status == dict.fromkeys(STATUS_KEYS.split()) | {
        **dict.fromkeys(("generation", "first_step", "step", "samples"), 0),
        "fold": 1,
        "servers": [],
        "workers": [],
        "state": "starting",
        "error": "",
    }


def test_poll_of_trained_job_has_the_stored_keys_and_types(tmp_path):
    def train(job):
        table = job.dense("w", np.zeros(4), ps.optim.SGD())
        for batch in job.batches(800, 4, shuffle=False):
            job.push({table: np.full(4, batch[0])}, loss=0.0 if job.step else None)
        job.log(z=1, a=math.inf)

    with Cluster(workers=2, checkpoint_dir=str(tmp_path)) as cluster:
        cluster.run(train)
        poll = cluster.poll()
    status = poll["status"]
    assert list(status) == STATUS_KEYS.split()
    assert (status["step"], status["loss"], status["strategy"]["mode"]) == (100, 0.0, "sync")
    assert list(status["checkpoint"]) == ["name", "step", "time"]
    assert list(status["servers"][0]) == SERVER_KEYS.split()
    assert list(status["servers"][0]["gradient"]) == ["noise", "whole", "samples_per_weight"]
    assert list(status["servers"][0]["tables"]["w"]) == ["rows", "bytes"]
    assert list(status["workers"][0]) == WORKER_KEYS.split()
    assert list(status["workers"][0]["seconds"]) == ["data", "compute", "transfer", "wait"]
    assert repr([row[:3] for row in poll["steps"][:2]]) == "[[1, None, 8], [2, 0.0, 16]]"
    assert list(poll["timings"][0]) == TIMING_KEYS.split()
    assert type(poll["timings"][0]["samples"]) is type(status["samples"]) is int
    assert list(poll["metrics"][0]) == ["step", "values", "time", "rank"]
    assert list(poll["metrics"][0]["values"].items()) == [("z", 1), ("a", math.inf)]
    assert {tuple(event) for event in poll["events"]} == {("time", "kind", "message")}


def test_huge_weight_and_non_utf8_metric_name_reach_the_poll():
    with Cluster() as cluster:
        with cluster.connect() as job:
            for _ in range(2):
                job.push({}, weight=1e30)
            job.log(**{"loss-\udce9": 1})
        poll = cluster.poll()
    assert poll["status"]["samples"] == 2e30
    assert poll["metrics"][0]["values"] == {"loss-\\udce9": 1}


def test_records_beyond_the_message_limit_arrive_in_one_poll():
    name, record_count = "x" * 2**20, 40
    with Cluster() as cluster:
        for start in range(0, record_count, 10):
            with cluster.connect() as job:
                for index in range(start, start + 10):
                    job.log(**{name: index})
        records = cluster.poll()["metrics"]
        assert [record["values"][name] for record in records] == list(range(record_count))
        assert not cluster.poll()["metrics"]
