"""Compiles kernels to object code, caches that code, and loads it without importing numba.

`numba.njit(cache=True)` would replace this package, but every process would then import numba and
initialize its compiler, even with a warm cache. That roughly doubles a job's time to its first
step, which forfeits the start-up target in docs/performance.md, and doubles the resident memory of
an idle process. Nothing outside this package depends on CPython's or NumPy's binary interface.
"""
