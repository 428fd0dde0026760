import errno
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

from psstrategy import kernels
from psstrategy.kernels.runtime import cache, sources

KERNEL_SCRIPT = """
import sys, numpy as np
from psstrategy import kernels
assert kernels.compute_squared_norm(np.float32([3, 4])) == 25
print("compiled" if "numba" in sys.modules else "loaded")
"""


def run_kernel_script():
    command = [sys.executable, "-c", KERNEL_SCRIPT]
    return subprocess.check_output(command, text=True).strip()


def clear_memoized_results():
    cache._find_cache_directory.cache_clear()
    sources.read_sources.cache_clear()


@pytest.fixture
def cache_root(monkeypatch, tmp_path):
    """The directory that holds all three cache locations: numba, home and tmp."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "numba"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    (tmp_path / "tmp").mkdir()
    clear_memoized_results()
    yield tmp_path
    clear_memoized_results()


def fill_cache():
    for name in sources.find_kernel_modules():
        cache.write_kernel(name, name.encode())


def test_process_after_warm_up_does_not_import_numba():
    kernels.warm_up()
    assert cache.is_compiled()
    script = "import sys, psstrategy.tables as t; t.warm_up(); sys.exit('numba' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_corrupt_kernel_is_recompiled_and_then_loaded(cache_root):
    cache.write_kernel("compute_squared_norm", b"object code")
    [path] = cache_root.rglob("compute_squared_norm.*")
    path.write_bytes(path.read_bytes()[:-1])
    assert [run_kernel_script(), run_kernel_script()] == ["compiled", "loaded"]
    assert list(cache_root.rglob("compute_squared_norm.*")) == [path]


def test_cache_is_incomplete_while_any_kernel_is_corrupt_or_missing(cache_root):
    fill_cache()
    assert cache.is_compiled()
    [path] = cache_root.rglob("find_slots.*")
    content = path.read_bytes()
    for corrupt_content in (b"", content[:-1], content[:5] + bytes([content[5] ^ 1]) + content[6:]):
        path.write_bytes(corrupt_content)
        assert (cache.read_kernel("find_slots"), cache.is_compiled()) == (None, False)
    path.unlink()
    assert not cache.is_compiled()


def test_cache_is_incomplete_after_a_failed_write(cache_root):
    fill_cache()
    [path] = cache_root.rglob("find_slots.*")
    path.unlink()
    path.mkdir()  # Makes the write fail, even for root.
    fill_cache()
    assert not cache.is_compiled()


@pytest.mark.parametrize("edited_path", ["optimizer_layout.py", "runtime/compiler.py", "new.py"])
def test_editing_any_source_invalidates_the_cache(cache_root, monkeypatch, edited_path):
    fill_cache()
    package_copy = shutil.copytree(kernels.__path__[0], cache_root / "package")
    monkeypatch.setattr(sources, "_PACKAGE_DIRECTORY", package_copy)
    clear_memoized_results()
    assert cache.is_compiled()
    with (package_copy / edited_path).open("a") as file:
        file.write("CONSTANT = 1\n")
    clear_memoized_results()
    assert not cache.is_compiled()


def get_cache_location(cache_root):
    clear_memoized_results()
    directory = cache.find_cache_directory()
    return directory and directory.relative_to(cache_root).parts[0]


def grant_world_write(path):
    path.chmod(0o777)


def grant_group_write(path):
    path.chmod(0o775)


def change_owner(path):
    if os.geteuid() != 0:
        pytest.skip("only root can change a file's owner")
    os.chown(path, 65534, 65534)


@pytest.mark.parametrize("make_untrusted", [grant_world_write, change_owner])
@pytest.mark.parametrize("levels_up", [0, 1, 2])
def test_directory_that_another_user_controls_is_skipped(cache_root, make_untrusted, levels_up):
    for location in ("numba", "home", "tmp"):
        assert get_cache_location(cache_root) == location
        assert not cache.is_compiled()
        fill_cache()
        directory = cache.find_cache_directory()
        # The temporary directory itself is expected to be shared.
        make_untrusted([directory, *directory.parents][min(levels_up, 2 - (location == "tmp"))])
    assert get_cache_location(cache_root) is None
    fill_cache()
    assert (cache.read_kernel("find_slots"), cache.is_compiled()) == (None, False)


@pytest.mark.parametrize("make_untrusted", [grant_world_write, grant_group_write, change_owner])
def test_file_that_another_user_controls_is_ignored_and_replaced(cache_root, make_untrusted):
    fill_cache()
    [path] = cache_root.rglob("find_slots.*")
    make_untrusted(path)
    assert (cache.read_kernel("find_slots"), cache.is_compiled()) == (None, False)
    fill_cache()
    assert cache.is_compiled()


def test_group_writable_cache_directory_is_skipped(cache_root):
    grant_group_write(cache.find_cache_directory())
    assert get_cache_location(cache_root) == "home"


@pytest.mark.parametrize("base_mode", [0o775, 0o1777])
def test_cache_is_usable_with_a_zero_umask_and_a_linked_or_sticky_base(cache_root, base_mode):
    (cache_root / "scratch").mkdir()
    (cache_root / "scratch").chmod(base_mode)
    (cache_root / "numba").symlink_to(cache_root / "scratch")
    original_umask = os.umask(0)
    try:
        fill_cache()
    finally:
        os.umask(original_umask)
    assert (get_cache_location(cache_root), cache.is_compiled()) == ("numba", True)


def exhaust_inodes(monkeypatch, directory):
    """Make creating a file or a directory under `directory` fail, as on a full file system."""
    original_open, original_mkdir = os.open, os.mkdir

    def raise_if_full(path, is_creation):
        if is_creation and Path(path).is_relative_to(directory):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def open_file(path, flags, *arguments, **options):
        raise_if_full(path, flags & (os.O_WRONLY | os.O_RDWR))
        return original_open(path, flags, *arguments, **options)

    def make_directory(path, *arguments):
        raise_if_full(path, not Path(path).exists())
        original_mkdir(path, *arguments)

    monkeypatch.setattr(os, "open", open_file)
    monkeypatch.setattr(os, "mkdir", make_directory)


@pytest.mark.parametrize("directory_exists", [False, True])
def test_full_file_system_falls_back_to_the_next_location(
    cache_root, monkeypatch, directory_exists
):
    if directory_exists:
        cache.find_cache_directory()
    exhaust_inodes(monkeypatch, cache_root / "numba")
    assert get_cache_location(cache_root) == "home"


def test_complete_cache_is_used_on_a_full_file_system(cache_root, monkeypatch):
    fill_cache()
    exhaust_inodes(monkeypatch, cache_root)
    assert (get_cache_location(cache_root), cache.is_compiled()) == ("numba", True)


def test_kernel_runs_when_no_location_is_writable(cache_root, monkeypatch):
    exhaust_inodes(monkeypatch, cache_root)
    monkeypatch.delitem(vars(kernels), "compute_squared_norm", raising=False)
    assert kernels.compute_squared_norm(np.float32([3, 4])) == 25
    assert (get_cache_location(cache_root), cache.is_compiled()) == (None, False)


def test_key_depends_on_package_versions_but_not_on_modification_times(cache_root, monkeypatch):
    original_directory = Path(importlib.util.find_spec("numba").origin).parent
    package_copy = cache_root / "site-packages" / "numba"
    package_copy.mkdir(parents=True)
    for name in ("__init__.py", "_version.py"):
        os.utime(shutil.copy(original_directory / name, package_copy), (0, 0))
    fill_cache()
    monkeypatch.delitem(sys.modules, "numba", raising=False)
    monkeypatch.syspath_prepend(package_copy.parent)
    clear_memoized_results()
    assert cache.is_compiled()
    (package_copy / "_version.py").write_text("version = '99.0'")
    clear_memoized_results()
    assert not cache.is_compiled()


@pytest.mark.parametrize("name", ["NUMBA_OPT", "NUMBA_BOUNDSCHECK", "NUMBA_FUTURE_OPTION"])
def test_code_compiled_with_another_numba_setting_is_not_reused(cache_root, monkeypatch, name):
    assert not cache.is_compiled()
    monkeypatch.setenv(name, "0")
    fill_cache()
    assert cache.is_compiled()
    monkeypatch.delenv(name)
    assert not cache.is_compiled()


def test_code_compiled_with_a_numba_config_file_is_not_reused(cache_root, monkeypatch):
    monkeypatch.chdir(cache_root)
    Path(".numba_config.yaml").write_text("opt: 0")
    fill_cache()
    Path(".numba_config.yaml").unlink()
    assert not cache.is_compiled()


@pytest.mark.parametrize("name", ["NUMBA_NUM_THREADS", "NUMBA_DISABLE_JIT"])
def test_setting_that_does_not_affect_generated_code_keeps_the_cache(cache_root, monkeypatch, name):
    fill_cache()
    monkeypatch.setenv(name, "1")
    assert cache.is_compiled()
