"""An on-disk cache for compiled kernels. It overrides private methods of numba's `FunctionCache`."""

import functools
import hashlib
from pathlib import Path
from typing import Any

from numba.core import config
from numba.core.caching import FunctionCache


@functools.cache
def _hash_file(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


@functools.cache
def _hash_dependencies(function: Any) -> bytes:
    """Hash this package's source, and the source file, global constants and transitive callees of `function`."""
    paths = [*map(str, sorted(Path(__file__).parent.glob("*.py"))), function.__code__.co_filename]
    digest = hashlib.sha256(b"".join(map(_hash_file, paths)))
    for name in function.__code__.co_names:
        value = function.__globals__.get(name)
        if hasattr(value, "py_func"):
            digest.update(_hash_dependencies(value.py_func))
        elif isinstance(value, int | float | tuple):
            digest.update(repr(value).encode())
    return digest.digest()


class DependencyAwareCache(FunctionCache):  # type: ignore[misc]
    """A cache that is also invalidated by changes in other files, and that loads without initializing the compiler."""

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        return super()._index_key(signature, codegen), _hash_dependencies(self._py_func), config.BOUNDSCHECK

    def load_overload(self, signature: Any, context: Any) -> Any:
        # The base method first calls `context.refresh()`, which imports all of numba's implementations.
        # That takes longer than processing a small capture, and cached code does not need it.
        with self._guard_against_spurious_io_errors():
            return self._load_overload(signature, context)
