"""The disk cache of compiled kernels. It is the only code that uses numba's cache internals.

numba's own cache checks only the file that defines a kernel. But a kernel also compiles in the
kernels and constants that it imports, so an upgrade could leave stale code running. This cache is
keyed on all of those.
"""

import hashlib
import inspect
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.core.runtime import rtsys

logger = logging.getLogger(__name__)

_REPORT_SECONDS = 5


def enable_cache(dispatcher: Any) -> None:
    with suppress(RuntimeError):  # No folder can be written, so each start compiles afresh.
        dispatcher._cache = _Cache(dispatcher.py_func)


class CompileProgress:
    """Says every few seconds what a first start is waiting for."""

    def __init__(self) -> None:
        self._compiled, self._reported = 0, -math.inf

    def note(self, dispatcher: Any) -> None:
        if not dispatcher.stats.cache_misses:
            return
        self._compiled += 1
        if time.monotonic() - self._reported >= _REPORT_SECONDS:
            self._reported = time.monotonic()
            logger.warning(
                "Compiling kernels for this processor, which an install needs once: %d done (%s).",
                self._compiled,
                dispatcher.py_func.__module__,
            )


class _Cache(FunctionCache):  # type: ignore[misc]
    """One kernel's cache, keyed on a digest of its sources. Saving deletes the stale entries."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        del self._cache_file
        self._stem = f"{Path(inspect.getfile(function)).stem}.{function.__name__}-"

    @cached_property
    def _digest(self) -> str:
        """Taken at first use, since a lazy kernel may name what its file defines further down."""
        return hashlib.sha256(b"".join(_sources(self._py_func, set()))).hexdigest()[:16]

    @cached_property
    def _cache_file(self) -> Any:
        # The digest is in the file name too, or a worker could pair a new index with old code.
        name = f"{self._impl.filename_base}.{self._digest}"
        return IndexDataCacheFile(self.cache_path, name, self._digest)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        """numba would first import its whole compiler, which takes a fifth of a server's start."""
        rtsys.initialize(target_context)
        return self._load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk must not stop a start.
            super().save_overload(sig, data)
            for path in Path(self.cache_path).glob(f"{self._stem}*.nb[ci]"):
                if self._digest not in path.name:
                    path.unlink()


def _sources(function: Any, seen: set[Any]) -> Iterator[bytes]:
    """The text of a function's file and of its decorator's, and each global that it names."""
    yield _file_digest(function.__module__) + _file_digest(f"{__package__}.compiler")
    names = sorted(_names(function.__code__))
    modules = [sys.modules[function.__module__]]
    for scope in map(vars, modules):
        for value in (inspect.unwrap(scope[name]) for name in names if name in scope):
            if isinstance(value, ModuleType):
                if value.__name__.startswith("shortlist") and value not in modules:
                    modules.append(value)
            elif not callable(value):
                yield repr(value.tolist() if isinstance(value, np.ndarray) else value).encode()
            elif getattr(value, "__module__", "").startswith("shortlist") and value not in seen:
                seen.add(value)
                yield _file_digest(value.__module__)
                yield from _sources(value, seen) if inspect.isfunction(value) else ()


def _names(code: CodeType) -> set[str]:
    inner = (_names(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)


@cache
def _file_digest(module: str) -> bytes:
    return hashlib.sha256(Path(inspect.getfile(sys.modules[module])).read_bytes()).digest()
