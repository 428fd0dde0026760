import pytest

from tests.launch.launched_job import LaunchedJob


@pytest.fixture
def launch_job(tmp_path):
    jobs = []

    def launch_job(*options, **kwargs):
        jobs.append(LaunchedJob(tmp_path, *options, **kwargs))
        return jobs[-1]

    yield launch_job
    for job in jobs:
        if job.process.poll() is None:
            job.process.kill()
            job.wait_for_exit()
