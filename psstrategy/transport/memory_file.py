"""Anonymous memory files (memfd_create(2)), which exist only while a process holds them."""

import ctypes
import mmap
import os

MEMORY_FILE_NAME = "psstrategy"
# Linux's values. Pythons from conda and uv are often built without these names or memfd_create.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_MAP_FIXED = 0x10
F_ADD_SEALS, F_GET_SEALS, F_SEAL_SHRINK = 1033, 1034, 2


def create_memory_file() -> int:
    """Return the file descriptor of a new, empty, sealable file."""
    libc = ctypes.CDLL(None, use_errno=True)
    descriptor = libc.memfd_create(MEMORY_FILE_NAME.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def map_shared(descriptor: int) -> mmap.mmap:
    """Map a whole file without keeping a descriptor, which `mmap.mmap` does before Python 3.13."""
    size_bytes = os.fstat(descriptor).st_size
    # The file replaces this placeholder's pages, and the placeholder still unmaps them.
    mapping = mmap.mmap(-1, size_bytes)
    address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
    libc_mmap = ctypes.CDLL(None, use_errno=True).mmap
    libc_mmap.restype = ctypes.c_void_p
    libc_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if libc_mmap(address, size_bytes, protection, flags, descriptor, 0) != address:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapping
