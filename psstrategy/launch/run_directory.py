"""The launcher's files in a run directory: the live status, the logs and scale requests."""

import contextlib
import fcntl
import itertools
import json
import math
import re
import secrets
import time
from pathlib import Path
from typing import Any

from psstrategy.atomic_file import replace_atomically
from psstrategy.errors import JobError, JobTimeoutError
from psstrategy.launch.spec import JobSpec, JobStatus, StrPath, validate_worker_count

DEFAULT_PARENT_DIRECTORY = "psstrategy-runs"
ACTIVE_STATES = ("starting", "running", "recovering", "stopping")

_STATUS_FILE = "status.json"
_SCALE_REQUEST_FILE = "scale.json"
_LOG_DIRECTORY = "logs"
_CHECKPOINT_DIRECTORY = "checkpoints"
_LOCK_FILE = ".lock"  # Locked while the launcher runs. The kernel releases it even on SIGKILL.
_SCALE_TIMEOUT_SECONDS = 30.0


class RunDirectory:
    """A directory that this launcher has locked. `RunRecorder` archives a previous record."""

    def __init__(self, spec: JobSpec) -> None:
        if spec.run_dir is None:
            self.path = _create_default_directory(spec)
        else:
            self.path = Path(spec.run_dir).absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self.checkpoint_url = spec.checkpoint_url
        """Where the job saves: the directory that `spec` names, a new one in `path`, or None."""
        self._lock_file = (self.path / _LOCK_FILE).open("a")
        try:
            self._acquire_lock()
            self.has_previous_run = (self.path / _STATUS_FILE).exists()
            for file_name in (_STATUS_FILE, _SCALE_REQUEST_FILE):
                (self.path / file_name).unlink(missing_ok=True)
            (self.path / _LOG_DIRECTORY).mkdir(exist_ok=True)
            if spec.has_default_checkpoints:  # An earlier run's are neither resumed nor replaced.
                self.checkpoint_url = str(_create_new_directory(self.path / _CHECKPOINT_DIRECTORY))
        except BaseException:
            self.close()
            raise

    @property
    def has_local_checkpoints(self) -> bool:
        """Whether `checkpoint_url` is the default of any run, which hosts need not share."""
        if self.checkpoint_url is None or "://" in self.checkpoint_url:
            return False
        path = Path(self.checkpoint_url).resolve()
        has_default_name = re.fullmatch(rf"{_CHECKPOINT_DIRECTORY}(-\d+)?", path.name)
        return bool(has_default_name) and (path.parent / _LOCK_FILE).exists()

    def append_log(self, process_name: str, data: bytes) -> None:
        path = self.path / _LOG_DIRECTORY / f"{process_name.replace(' ', '-')}.log"
        # A full disk must not fail the job.
        with contextlib.suppress(OSError), path.open("ab") as file:
            file.write(data)

    def write_status(self, status: JobStatus) -> None:
        _write_json(self.path / _STATUS_FILE, status)

    def read_scale_request(self) -> dict[str, Any] | None:
        try:
            return json.loads((self.path / _SCALE_REQUEST_FILE).read_bytes())
        except (OSError, ValueError):
            return None

    def close(self) -> None:
        self._lock_file.close()

    def _acquire_lock(self) -> None:
        for _ in range(10):  # `read_status` holds the lock briefly.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(self._lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.02)
        raise ValueError(f"a running job uses {self.path}: choose another --run-dir")


def read_status(run_dir: StrPath) -> JobStatus:
    """The latest status of a run. Its state is `crashed` if the launcher wrote no final status."""
    directory = Path(run_dir)
    status_path = directory / _STATUS_FILE
    for _ in range(100):  # A launcher writes its first status once its processes have started.
        if status_path.exists() or not _is_launcher_running(directory):
            break
        time.sleep(0.05)
    # Checked before reading, because a launcher writes its final status and then exits.
    is_launcher_running = _is_launcher_running(directory)
    try:
        status = json.loads(status_path.read_bytes())
        is_active = status["state"] in ACTIVE_STATES
    except (FileNotFoundError, NotADirectoryError):
        raise ValueError(
            f"{directory} has no {_STATUS_FILE}: pass the run directory that `psstrategy run` "
            "printed"
        ) from None
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{status_path} was not written by `psstrategy run`") from None
    if is_active and not is_launcher_running:
        status.update(state="crashed", error="the launcher was killed")
        status.update(steps_per_second=0.0, samples_per_second=0.0)
        for process in status["servers"] + status["workers"]:
            if process["alive"]:
                process.update(alive=False, state="ended")
    return status


def request_workers(run_dir: StrPath, workers: int) -> JobStatus:
    """Scale a running job to `workers`. Returns its status once the launcher has accepted that."""
    status = read_status(run_dir)
    worker_count = validate_worker_count(workers, status["slots"])
    request = {"id": secrets.token_hex(16), "workers": worker_count}
    deadline = time.monotonic() + _SCALE_TIMEOUT_SECONDS
    is_sent = False
    while status["scale_request"] != request["id"]:
        if status["state"] not in ACTIVE_STATES:
            raise JobError(f"the job in {run_dir} is not running: its state is {status['state']}")
        if time.monotonic() > deadline:
            raise JobTimeoutError(
                f"the launcher did not accept the scale request in {_SCALE_TIMEOUT_SECONDS:g} s"
            )
        if not is_sent:
            _write_json(Path(run_dir) / _SCALE_REQUEST_FILE, request)
            is_sent = True
        time.sleep(0.05)
        status = read_status(run_dir)
    return status


def _is_launcher_running(directory: Path) -> bool:
    try:
        with (directory / _LOCK_FILE).open() as lock_file:
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def _write_json(path: Path, document: dict[str, Any]) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(_replace_non_finite(document), indent=1) + "\n")


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, and a diverged loss must not make the status unreadable."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _create_default_directory(spec: JobSpec) -> Path:
    name = f"{Path(spec.script).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    path = Path.cwd() / DEFAULT_PARENT_DIRECTORY / name
    path.parent.mkdir(parents=True, exist_ok=True)
    return _create_new_directory(path)


def _create_new_directory(path: Path) -> Path:
    """Create `path` or, if it exists, the first of `path`-2, `path`-3, ... that does not."""
    name, suffixes = path.name, itertools.count(2)
    while True:
        try:
            path.mkdir()
        except FileExistsError:
            path = path.with_name(f"{name}-{next(suffixes)}")
        else:
            return path
