"""The disk cache of compiled kernels. It is the only code that uses numba's cache internals.

numba's own cache checks only the file that defines a kernel. But a kernel also compiles in the
kernels and constants that it imports, so an upgrade could leave stale code running. This cache is
keyed on all of those sources. It is there for correctness, and is not meant to be faster.
"""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

_OWN_IMPORT = re.compile(rb"^from (shortlist[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def enable_cache(dispatcher: Any) -> None:
    with suppress(RuntimeError):  # No folder can be written, so each start compiles afresh.
        dispatcher._cache = _Cache(dispatcher.py_func)


class _Cache(FunctionCache):  # type: ignore[misc]
    """One kernel's cache, keyed on a digest of its sources. Saving deletes the stale entries."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._stem = f"{Path(inspect.getfile(function)).stem}.{function.__name__}-"
        self._digest = _digest_of_sources(function.__module__)
        # The digest is in the file name too, or a worker could pair a new index with old code.
        name = f"{self._impl.filename_base}.{self._digest}"
        self._cache_file = IndexDataCacheFile(self.cache_path, name, self._digest)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):  # A full disk must not stop a start.
            super().save_overload(sig, data)
            for path in Path(self.cache_path).glob(f"{self._stem}*.nb[ci]"):
                if self._digest not in path.name:
                    path.unlink()


@cache
def _digest_of_sources(module: str) -> str:
    """Hash a module and every Shortlist module that it imports, directly or indirectly."""
    modules = [module]
    for name in modules:
        modules += sorted(_source(name)[1].difference(modules))
    return hashlib.sha256(b"".join(_source(name)[0] for name in modules)).hexdigest()[:16]


@cache
def _source(module: str) -> tuple[bytes, frozenset[str]]:
    """A module's text, and the Shortlist modules that it imports from."""
    text = Path(inspect.getfile(sys.modules[module])).read_bytes()
    imported = set()
    for origin, names in _OWN_IMPORT.findall(text):
        imported |= {origin, *(b"%s.%s" % (origin, name) for name in re.findall(rb"\w+", names))}
    return text, frozenset(map(bytes.decode, imported)).intersection(sys.modules)
