"""Every compiled loop. `kernels.name` loads a kernel from the disk cache, or compiles it.

A kernel is a top-level function of this package that is decorated with `@kernel`. Kernels check no
array lengths; their callers must. Compiled code may depend only on sources in this package,
because only those are in the cache key. Import-linter enforces that.
"""

import importlib
from typing import Any

from psstrategy.kernels.runtime import cache
from psstrategy.kernels.runtime.sources import find_kernel_modules


def __getattr__(name: str) -> Any:
    if name not in find_kernel_modules():
        raise AttributeError(f"module {__name__!r} has no kernel {name!r}")
    return _load_kernel(name)


def preload() -> None:
    """Load one kernel now: the first load initializes LLVM, which takes as long as all others."""
    _load_kernel("copy_finite")


def warm_up() -> None:
    """Compile or load every kernel, so that other processes find all of them in the cache."""
    for name in find_kernel_modules():
        _load_kernel(name)


def _load_kernel(name: str) -> Any:
    if name not in globals():
        from psstrategy.kernels.runtime.loader import load_object_code

        globals()[name] = load_object_code(name, cache.read_kernel(name) or _compile_kernel(name))
    return globals()[name]


def _compile_kernel(name: str) -> bytes:
    from psstrategy.kernels.runtime.compiler import compile_kernel

    module = importlib.import_module(find_kernel_modules()[name])
    object_code = compile_kernel(getattr(module, name))
    cache.write_kernel(name, object_code)
    return object_code
