import os
import sys

import pytest

from psstrategy import usage

V1_UNLIMITED = "9223372036854771712"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Returns a function that writes a cgroup file system and the /proc files that describe it."""
    monkeypatch.setattr(usage, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)

    def write_files(memberships, mounts, files):
        (tmp_path / "cgroup").write_text("".join(f"{line}\n" for line in memberships))
        lines = [b"20 1 8:1 / /media/caf\xe9 rw - ext4  rw"]
        for mount_root, name, filesystem in mounts:
            mount_point = str(tmp_path / name).replace(" ", r"\040")
            lines.append(
                f"30 20 0:9 {mount_root} {mount_point} rw shared:4 - {filesystem}".encode()
            )
        (tmp_path / "mountinfo").write_bytes(b"\n".join(lines) + b"\n")
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write_files


def count_cores_uncached():
    return usage.count_usable_cores.__wrapped__()


def test_v2_limits_of_every_ancestor_apply(write_cgroups):
    write_cgroups(
        ["0::/system.slice/job:7/step/task"],
        [("/", "cgroup fs", "cgroup2 cgroup2 rw")],
        {
            "cgroup fs/system.slice/cpu.max": "250000 100000",
            "cgroup fs/system.slice/memory.max": 8000,
            "cgroup fs/system.slice/memory.stat": "anon 7000\nfile 900\nshmem 500",
            "cgroup fs/system.slice/job:7/cpu.max": "800000 100000",
            "cgroup fs/system.slice/job:7/memory.max": 4000,
            "cgroup fs/system.slice/job:7/memory.stat": "anon 100\nshmem 20",
            "cgroup fs/system.slice/job:7/step/cpu.max": "max 100000",
            "cgroup fs/system.slice/job:7/step/memory.max": "max",
            "cgroup fs/system.slice/other/cpu.max": "100000 100000",
        },
    )
    assert count_cores_uncached() == 3
    assert usage.read_cgroup_memory_budgets() == [(4000, 120), (8000, 7500)]


def test_v1_limits_of_every_ancestor_apply_in_a_hybrid_hierarchy(write_cgroups):
    write_cgroups(
        ["5:cpuset:/other", "4:memory:/slurm/job/step", "3:cpu,cpuacct:/slurm/job", "0::/"],
        [
            ("/", "unified", "cgroup2 cgroup2 rw"),
            ("/", "cpuset", "cgroup cgroup rw,cpuset"),
            ("/", "cpu,cpuacct", "cgroup cgroup rw,cpu,cpuacct"),
            ("/", "memory", "cgroup cgroup rw,memory"),
        ],
        {
            "cpu,cpuacct/slurm/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/slurm/cpu.cfs_period_us": 50000,
            "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/memory.stat": "total_rss 9000",
            "memory/slurm/job/memory.limit_in_bytes": 4000,
            "memory/slurm/job/memory.stat": "rss 0\nshmem 0\ntotal_rss 300\ntotal_shmem 40",
        },
    )
    assert count_cores_uncached() == 4
    assert usage.read_cgroup_memory_budgets() == [(4000, 340)]


@pytest.mark.parametrize(
    ("cgroup_path", "mount_root"), [("/docker/a", "/docker/a"), ("/", "/"), ("/", "/docker/a")]
)
def test_container_limits_at_the_mount_point_apply(write_cgroups, cgroup_path, mount_root):
    write_cgroups(
        [f"1:cpu,memory:{cgroup_path}"],
        [(mount_root, "v1", "cgroup cgroup rw,cpu,memory")],
        {
            "v1/cpu.cfs_quota_us": 50000,
            "v1/cpu.cfs_period_us": 100000,
            "v1/memory.limit_in_bytes": V1_UNLIMITED,
            "v1/memory.stat": "hierarchical_memory_limit 4000\ntotal_rss 300",
        },
    )
    assert count_cores_uncached() == 1
    assert usage.read_cgroup_memory_budgets() == [(4000, 300)]


@pytest.mark.usefixtures("write_cgroups")
def test_host_without_cgroups_has_no_limits():
    assert (count_cores_uncached(), usage.read_cgroup_memory_budgets()) == (64, [])


def test_files_of_this_host_are_parsed():
    assert 1 <= count_cores_uncached() <= os.cpu_count()
    assert all(budget.limit_bytes > 0 for budget in usage.read_cgroup_memory_budgets())
