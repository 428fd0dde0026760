"""A digest of everything that determines the kernels' machine code.

It uses file contents only, because container image layers and copies change modification times.
"""

import contextlib
import hashlib
import importlib.util
import os
import re
import sys
from pathlib import Path

from psstrategy.kernels.runtime.sources import read_sources

# These identify a release. `importlib.metadata` would add tens of milliseconds to start-up.
_VERSION_FILE_PER_PACKAGE = {
    "numba": "_version.py",
    "llvmlite": "_version.py",
    "numpy": "version.py",
}

# Every numba and llvmlite variable is in the key, except those known not to affect generated code.
_COMPILER_VARIABLE = re.compile(
    r"LLVMLITE_|NUMBA_(?!CACHE_|CUDA_|DISABLE_CUDA|DISABLE_JIT|NUM_THREADS|THREADING_LAYER)"
)
_NUMBA_CONFIG_PATH = Path(".numba_config.yaml")  # Numba reads it from the working directory.


def read_compiler_settings() -> str:
    """The settings that numba takes from the environment. They can change while a process runs."""
    variables = sorted(item for item in os.environ.items() if _COMPILER_VARIABLE.match(item[0]))
    config_file = b""
    with contextlib.suppress(OSError):
        config_file = _NUMBA_CONFIG_PATH.read_bytes()
    return repr((variables, config_file))


def compute_cache_key(compiler_settings: str) -> str:
    versions = [_read_package_file(*item) for item in _VERSION_FILE_PER_PACKAGE.items()]
    platform = (sys.version, os.uname().machine, _read_cpu_features())
    inputs = (read_sources(), versions, platform, compiler_settings)
    return hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]


def _read_package_file(package_name: str, file_name: str) -> bytes:
    """Reads the file without importing its package."""
    module_spec = importlib.util.find_spec(package_name)
    if module_spec is None or module_spec.origin is None:
        raise ModuleNotFoundError(f"No module named {package_name!r}", name=package_name)
    return Path(module_spec.origin).with_name(file_name).read_bytes()


def _read_cpu_features() -> str:
    """Hosts with different processors may share a home directory, but not machine code."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""
