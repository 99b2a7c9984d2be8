"""The decorators that compile the packet path with numba.

Python code calls a `jit_kernel`, which calls functions that have one of the other decorators. Compiled code cannot
allocate: it works in arrays that the caller owns, which eliminates reference counting. It does not check bounds,
so every length that comes from a packet must be validated before use.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import numba

from common.jit.cache import DependencyAwareCache

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

# No numba runtime (allocation and reference counting), no exception on division by zero, and no C entry point.
_COMMON_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}


@functools.cache  # warn once per process
def _warn_cache_unavailable() -> None:
    print("warning: compiling on every run; set NUMBA_CACHE_DIR to a writable directory", file=sys.stderr)


def jit_kernel(function: FunctionT) -> FunctionT:
    """Compile an entry point that Python code calls. It releases the GIL, and its machine code is cached on disk."""
    dispatcher = numba.njit(nogil=True, **_COMMON_OPTIONS)(function)
    try:
        dispatcher._cache = DependencyAwareCache(function)
    except RuntimeError:  # no writable cache directory: for example, root owns the package and the user has no home
        _warn_cache_unavailable()
    return dispatcher


def jit_inline(function: FunctionT) -> FunctionT:
    """Compile a function that only compiled code calls, and inline it at every call site."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **_COMMON_OPTIONS)(function)


def jit_function(function: FunctionT) -> FunctionT:
    """Like `jit_inline`, without forced inlining, which only slows the compilation of a large, shared function."""
    return numba.njit(no_cpython_wrapper=True, **_COMMON_OPTIONS)(function)


def jit_fastmath(function: FunctionT) -> FunctionT:
    """Like `jit_function`, but floating-point operations may be reassociated, so that long sums are vectorized."""
    return numba.njit(no_cpython_wrapper=True, fastmath={"reassoc", "contract", "nsz"}, **_COMMON_OPTIONS)(function)
