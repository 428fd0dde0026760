import signal

import pytest

from psstrategy.launch import JobSpec, read_status
from psstrategy.launch.redaction import SecretRedactor, redact_command
from psstrategy.launch.reporting.plan import describe_plan
from tests.launch.launched_job import COUNTING_SCRIPT

SECRET = "dummy-secret-7291"
# A local file system that requires a password, and quotes its URL as real clients' logs do.
FILE_SYSTEM_SOURCE = f"""
import sys
from urllib.parse import urlsplit
from fsspec.implementations.local import LocalFileSystem

class MockFileSystem(LocalFileSystem):
    protocol = "mock"

    @classmethod
    def _strip_protocol(cls, path):
        return urlsplit(str(path)).path

    @staticmethod
    def _get_kwargs_from_urls(url):
        print("opening", url, file=sys.stderr)
        assert urlsplit(url).password == {SECRET!r}
        return dict()
"""


@pytest.mark.parametrize(
    ("script_args", "expected_args"),
    [
        (f"--data s3://user:{SECRET}@bucket/x", "--data s3://user:***@bucket/x"),
        (f"--data=https://host/x?sig={SECRET}", "--data=https://host/x?sig=***"),
        (f"https://host/x?token={SECRET} 3", "https://host/x?token=*** 3"),
        (f"--hf-token {SECRET}== --lr 1", "--hf-token *** --lr 1"),
        (f"--api_key={SECRET} input", "--api_key=*** input"),
        (f"db.password={SECRET}", "db.password=***"),
        ("--max-tokens 5 --token-file f --use-token --lr=1", None),
    ],
)
def test_secret_script_arguments_are_redacted(script_args, expected_args):
    spec = JobSpec("train.py", script_args.split())
    assert redact_command(spec) == ["train.py", *(expected_args or script_args).split()]
    assert SECRET not in SecretRedactor(spec).redact_text(script_args)
    assert SECRET not in describe_plan(spec)


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("AWS_SECRET_ACCESS_KEY", SECRET, True),
        ("AWS_SESSION_TOKEN", SECRET, True),
        ("AZURE_STORAGE_CONNECTION_STRING", SECRET, True),
        ("FSSPEC_S3_SECRET", SECRET, True),
        ("FSSPEC_S3", f'{{"client_kwargs": {{"aws_secret_access_key": "{SECRET}"}}}}', True),
        ("FSSPEC_S3", '{"truncated', False),
        ("DATABASE_URL", f"postgres://user:{SECRET}@host/db", True),
        ("AWS_DEFAULT_REGION", "eu-central-1", False),
        ("PSSTRATEGY_TOKEN_FILE", "/run/secrets/token", False),
        ("PAD_TOKEN", "0", False),
    ],
)
def test_secret_variables_are_redacted_from_output(name, value, is_secret):
    redactor = SecretRedactor(JobSpec("train.py", env={name: value}))
    output = b"step 0 \xff " + value.encode()
    redacted_output = redactor.redact_bytes(output)
    assert (redacted_output != output) == is_secret
    assert redacted_output.startswith(b"step 0 \xff ")
    assert SECRET.encode() not in redacted_output


def test_ray_plan_and_runtime_environment_contain_no_secret(tmp_path):
    pytest.importorskip("ray")
    from psstrategy.launch.backends.ray_cluster import list_excluded_paths

    url = f"s3://user:{SECRET}@bucket/saved"
    spec = JobSpec("train.py", ray=f"ray://127.0.0.1:1?token={SECRET}", checkpoint_dir=url)
    assert SECRET not in describe_plan(spec)
    assert list_excluded_paths(spec, tmp_path) == ["/psstrategy-runs"]


def test_checkpoint_password_reaches_only_the_storage(launch_job, tmp_path):
    (tmp_path / "mock_storage.py").write_text(FILE_SYSTEM_SOURCE)
    (metadata_dir := tmp_path / "mock_storage-1.dist-info").mkdir()
    (metadata_dir / "METADATA").write_text("Name: mock_storage\nVersion: 1\n")
    (metadata_dir / "entry_points.txt").write_text(
        "[fsspec.specs]\nmock=mock_storage:MockFileSystem"
    )
    job = launch_job(
        f"--checkpoint-dir=mock://user:{SECRET}@localhost{tmp_path}/saved",
        script=f"import os, sys\nprint(os.environ['API_KEY'], file=sys.stderr){COUNTING_SCRIPT}",
        env={"PYTHONPATH": str(tmp_path), "API_KEY": f"other-{SECRET}"},
    )
    job.wait_for_training()
    for process in job.list_descendants():
        assert SECRET not in " ".join(process.cmdline())
    job.process.send_signal(signal.SIGTERM)
    assert job.wait_for_exit() == 128 + signal.SIGTERM
    assert read_status(job.run_dir)["checkpoint"]["step"] > 0
    assert "opening mock://user:***@" in (job.run_dir / "logs/server-0.log").read_text()
    paths = [path for path in job.run_dir.rglob("*") if path.is_file()]
    assert not [path for path in paths if SECRET in path.read_text()]
    assert SECRET not in job.stderr
