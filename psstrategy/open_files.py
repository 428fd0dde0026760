"""The limit on this process's open file descriptors, which its children inherit."""

import resource
import sys

# macOS rejects a soft limit above OPEN_MAX. Linux's hard limit can be a billion, and some programs
# loop over every possible descriptor.
_MAX_SOFT_LIMIT = 10_240 if sys.platform == "darwin" else 65_536


def raise_open_file_limit() -> None:
    """Raise the soft limit, often 1,024 or 256: a server needs several descriptors per worker."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = min(hard_limit, _MAX_SOFT_LIMIT)
    if soft_limit < new_limit:
        resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))
