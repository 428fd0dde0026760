import contextlib
import dataclasses
import errno
import fcntl
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from psstrategy.checkpoint import CheckpointDirectory, OwnershipError, owner_record, ownership
from psstrategy.checkpoint.owner_record import OwnerRecord
from psstrategy.checkpoint.storage import Storage, StorageError
from psstrategy.errors import CheckpointError

OWNER_SCRIPT = """
import sys
from psstrategy.checkpoint import CheckpointDirectory
CheckpointDirectory(sys.argv[1]).acquire_ownership("first")
print("acquired", flush=True)
sys.stdin.read()
"""
REMOTE_RECORD_NAME = ".owner-0123456789abcdef-0123456789abcdef"


@pytest.fixture
def acquire():
    with contextlib.ExitStack() as stack:

        def acquire_directory(url, job_id):
            directory = CheckpointDirectory(url)
            stack.callback(directory.release_ownership)
            directory.acquire_ownership(job_id)
            return directory

        yield acquire_directory


@pytest.fixture
def clock(monkeypatch):
    """Simulated time for a job that waits. `on_sleep` runs in place of each sleep."""
    clock = SimpleNamespace(seconds=0.0, on_sleep=lambda: None, time=time.time)

    def advance_clock(seconds):
        clock.seconds += seconds
        clock.on_sleep()

    clock.monotonic, clock.sleep = lambda: clock.seconds, advance_clock
    monkeypatch.setattr(ownership, "time", clock)
    return clock


@pytest.fixture
def owner_process(tmp_path):
    command = [sys.executable, "-c", OWNER_SCRIPT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"acquired\n"
        yield process


def write_remote_record(root, renewal_time):
    record = dataclasses.replace(
        OwnerRecord.create([]), host="node-7", pid_scope="node-7", renewal_time=renewal_time
    )
    (root / REMOTE_RECORD_NAME).write_bytes(record.encode())


def fail_writes(monkeypatch):
    def fail_write(*args):
        raise StorageError("No space left on device")

    for name in ("write_file", "write_in_place", "write_atomically"):
        monkeypatch.setattr(Storage, name, fail_write)


@pytest.mark.parametrize("is_other_container", [False, True])
def test_live_owner_is_named_and_killed_owner_is_replaced_without_delay(
    tmp_path, acquire, clock, owner_process, monkeypatch, is_other_container
):
    if is_other_container:
        monkeypatch.setattr(owner_record, "_get_pid_scope", lambda: "another pid namespace")
    owner = f"process {owner_process.pid} on host {socket.gethostname()}"
    with pytest.raises(OwnershipError, match=f"{tmp_path} is in use by another job \\({owner}"):
        acquire(tmp_path, "second")
    owner_process.kill()
    os.waitid(os.P_PID, owner_process.pid, os.WEXITED | os.WNOWAIT)  # Leaves a zombie.
    acquire(tmp_path, "second").release_ownership()
    assert clock.seconds == 0
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("has_reused_pid", [False, True])
def test_exited_owner_on_object_store_is_replaced_without_delay(
    memory_url, acquire, clock, has_reused_pid
):
    change = {"process_start_seconds": -5.0} if has_reused_pid else {"pid": 2**31 - 2}
    record = dataclasses.replace(OwnerRecord.create([]), **change)
    Storage(memory_url, 1).write_in_place(REMOTE_RECORD_NAME, record.encode())
    acquire(memory_url, "second")
    assert clock.seconds == 0


@pytest.mark.parametrize("clock_offset_seconds", [-86400, 0, 86400])
def test_live_owner_on_another_host_is_refused_at_its_next_renewal(
    tmp_path, acquire, clock, clock_offset_seconds
):
    def renew_on_schedule():
        if clock.seconds >= ownership.RENEWAL_INTERVAL_SECONDS:
            write_remote_record(tmp_path, time.time() + clock_offset_seconds)

    write_remote_record(tmp_path, time.time() + clock_offset_seconds)
    clock.on_sleep = renew_on_schedule
    with pytest.raises(OwnershipError, match="on host node-7"):
        acquire(tmp_path, "second")
    assert clock.seconds == pytest.approx(3, abs=0.5)
    assert [path.name for path in tmp_path.iterdir()] == [REMOTE_RECORD_NAME]


@pytest.mark.parametrize(("age_seconds", "expected_wait"), [(-86400, 20), (86400, 7.5), (None, 20)])
def test_dead_owner_on_another_host_is_replaced_when_lease_expires(
    tmp_path, acquire, clock, age_seconds, expected_wait
):
    if age_seconds is None:
        (tmp_path / REMOTE_RECORD_NAME).write_bytes(b'{"host": "no')
    else:
        write_remote_record(tmp_path, time.time() - age_seconds)
    acquire(tmp_path, "second")
    assert clock.seconds == pytest.approx(expected_wait, abs=0.5)
    assert not (tmp_path / REMOTE_RECORD_NAME).exists()


def test_release_cancels_wait_for_expiry(tmp_path, directory, clock):
    write_remote_record(tmp_path, time.time())
    is_waiting = threading.Event()
    clock.on_sleep, clock.monotonic = is_waiting.set, lambda: 0  # The lease never expires.
    with ThreadPoolExecutor(1) as executor:
        acquisition = executor.submit(directory.acquire_ownership, "second")
        is_waiting.wait()
        directory.release_ownership()
    assert "the job ended" in str(acquisition.exception())
    assert [path.name for path in tmp_path.iterdir()] == [REMOTE_RECORD_NAME]


def test_file_system_without_locks_relies_on_renewals(tmp_path, acquire, monkeypatch):
    def fail_lock(file, operation):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", fail_lock)
    monkeypatch.setattr(ownership, "RENEWAL_INTERVAL_SECONDS", 0.02)
    acquire(tmp_path, "first")
    with pytest.raises(OwnershipError, match="in use by another job"):
        acquire(tmp_path, "second")


def test_released_directory_and_copy_of_owned_directory_are_free(tmp_path, acquire, clock):
    first = acquire(tmp_path / "original", "first")
    acquire(shutil.copytree(tmp_path / "original", tmp_path / "copy"), "second")
    first.release_ownership()
    acquire(tmp_path / "original", "third")
    assert clock.seconds == 0


@pytest.mark.parametrize("is_local", [True, False])
def test_replacement_of_same_job_takes_over_and_fences_predecessor(
    tmp_path, memory_url, acquire, clock, model, is_local
):
    url = tmp_path if is_local else memory_url
    suspended = acquire(url, "job")
    suspended.write_probe()
    replacement = acquire(url, "job")
    assert clock.seconds == 0
    for operation in (suspended.write_probe, lambda: model.save_checkpoint(suspended)):
        with pytest.raises(OwnershipError, match="was taken over by process"):
            operation()
    suspended.release_ownership()
    assert CheckpointDirectory(url).has_probe(replacement.write_probe())
    manifest = model.save_checkpoint(replacement)
    assert list(replacement.list_candidates()) == [manifest]


def test_delayed_renewal_does_not_restore_ownership(tmp_path, acquire, model):
    suspended = acquire(tmp_path, "job")
    (record_path,) = tmp_path.iterdir()
    content = record_path.read_bytes()
    replacement = acquire(tmp_path, "job")
    record_path.write_bytes(content)
    with pytest.raises(OwnershipError, match="was taken over"):
        model.save_checkpoint(suspended)
    assert model.save_checkpoint(replacement)


def test_predecessor_stays_fenced_after_successor_has_saved_and_ended(tmp_path, acquire, model):
    suspended = acquire(tmp_path, "job")
    suspended.write_probe()
    successor = acquire(tmp_path, "job")
    name = model.save_checkpoint(successor).name
    successor.release_ownership()
    with pytest.raises(OwnershipError, match=f"another job has saved {name}"):
        model.save_checkpoint(suspended)


def test_exactly_one_of_simultaneous_jobs_becomes_owner(tmp_path, acquire, monkeypatch):
    job_count, list_record_names = 4, ownership._list_record_names
    barrier, thread_state = threading.Barrier(job_count), threading.local()

    def list_simultaneously(storage):
        """Make every job see an empty directory, and then see every other job's record."""
        thread_state.call_count = getattr(thread_state, "call_count", 0) + 1
        is_synchronized = thread_state.call_count <= 2 and not barrier.broken
        if is_synchronized:
            barrier.wait()
        names = list_record_names(storage)
        if is_synchronized:
            barrier.wait()
        return names

    monkeypatch.setattr(ownership, "_list_record_names", list_simultaneously)
    with ThreadPoolExecutor(job_count) as executor:
        futures = [executor.submit(acquire, tmp_path, str(index)) for index in range(job_count)]
    barrier.abort()
    errors = [type(future.exception()) for future in futures if future.exception()]
    assert errors == [ownership.DirectoryInUseError] * (job_count - 1)
    assert len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("checkpoint_count", [0, 1])
def test_rollback_does_not_write(directory, model, tmp_path, monkeypatch, checkpoint_count):
    directory.remove_probe(directory.write_probe())
    names = [model.save_checkpoint(directory).name for _ in range(checkpoint_count)]
    directory.create_name(2)
    fail_writes(monkeypatch)
    probe_name = directory.write_probe()
    directory.remove_probe(probe_name)
    assert probe_name == "".join(names)
    assert [manifest.name for manifest in directory.list_candidates()] == names


def test_only_replacement_of_same_job_starts_on_full_disk(tmp_path, acquire, model, monkeypatch):
    manifest = model.save_checkpoint(acquire(tmp_path / "job", "job"))
    with monkeypatch.context() as patch:
        fail_writes(patch)
        with pytest.raises(CheckpointError, match="No space left"):
            acquire(tmp_path / "new", "job")
        assert list((tmp_path / "new").iterdir()) == []
        for _ in range(2):
            replacement = acquire(tmp_path / "job", "job")
            assert replacement.write_probe() == manifest.name
    assert model.save_checkpoint(replacement)
