"""A parameter server for Python: sync, async, half-async and geo training over gRPC.

The names in `__init__.pyi` are imported on first use, so that a command or a subpackage loads only
what it needs.
"""

import sys

import lazy_loader

if sys.platform == "win32":  # The runtime needs fcntl, resource, process groups and signals.
    raise ImportError("psstrategy runs on Linux and macOS, not on Windows: use WSL 2")

__getattr__, __dir__, _exports = lazy_loader.attach_stub(__name__, __file__)

# `import *` must not load the heavy subpackages, or shadow the caller's `torch`.
_SUBPACKAGES = ("data", "fleet", "goodput", "launch", "lightning", "runs", "torch")
__all__ = [name for name in _exports if name not in _SUBPACKAGES]
