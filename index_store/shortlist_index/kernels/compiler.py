"""How loops are compiled, and two instructions that numba lacks."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast, get_args

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

_SCALARS = {int: types.int64, float: types.float32}
_OWN_IMPORT = re.compile(rb"^from (shortlist[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def kernel(function: Function) -> Function:
    """For the request path: compile at import, for the annotated types of contiguous arrays.

    Left to itself numba compiles on first use, and again for each mix of mapped (read-only)
    and fresh arrays, which would stall a request for a second.
    """
    parameters = inspect.signature(function).parameters.values()
    signature = tuple(_numba_type(parameter.annotation) for parameter in parameters)
    dispatcher = _dispatcher(function, fastmath=True, error_model="numpy")
    dispatcher.compile(signature)
    dispatcher.disable_compile()
    return cast(Function, dispatcher)


def lazy_kernel(function: Function) -> Function:
    """For a build's loops: compile at first use, so that a server, which runs none, never pays."""
    return cast(Function, _dispatcher(function))


def _dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    dispatcher: Any = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):  # No folder can be written, so each start compiles afresh.
        dispatcher._cache = _Cache(function)
    return dispatcher


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's own watches one file, yet compiles in the kernels and constants of others."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._stem = f"{Path(inspect.getfile(function)).stem}.{function.__name__}-"
        self._digest = _digest_of_sources(function.__module__)
        # In the name too, or a worker could find a new index before the old code was replaced.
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
    """Of a module, and of all of ours that it imports, however indirectly."""
    modules = [module]
    for name in modules:
        modules += sorted(_source(name)[1].difference(modules))
    return hashlib.sha256(b"".join(_source(name)[0] for name in modules)).hexdigest()[:16]


@cache
def _source(module: str) -> tuple[bytes, frozenset[str]]:
    """Its text, and the modules that it imports from."""
    text = Path(inspect.getfile(sys.modules[module])).read_bytes()
    imported = set()
    for origin, names in _OWN_IMPORT.findall(text):
        imported |= {origin, *(b"%s.%s" % (origin, name) for name in re.findall(rb"\w+", names))}
    return text, frozenset(map(bytes.decode, imported)).intersection(sys.modules)


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    shape, dtype = get_args(annotation)
    element = numba.from_dtype(get_args(dtype)[0])
    return types.Array(element, 2 if shape == tuple[int, int] else 1, "C", readonly=True)


def _address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    start = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(start, [offset]), cgutils.voidptr_t)


def _prefetch(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature.args[0], *arguments)
        int32 = ir.IntType(32)
        form = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
        instruction = cgutils.get_or_insert_function(builder.module, form, "llvm.prefetch.p0")
        for_reading, into_every_level, of_data = int32(0), int32(3), int32(1)
        builder.call(instruction, [address, for_reading, into_every_level, of_data])

    return types.void(array, types.int64), emit


def _copy_bytes(_: Any, target: Any, at: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        to = _address(context, builder, signature.args[0], *arguments[:2])
        origin = _address(context, builder, signature.args[2], *arguments[2:4])
        cgutils.raw_memcpy(builder, to, origin, arguments[4], 1)
        return builder.add(arguments[1], arguments[4])

    return types.int64(target, types.int64, source, types.int64, types.int64), emit


prefetch: Callable[[Any, Any], None] = intrinsic(_prefetch)
"""prefetch(array, offset): start to load array.flat[offset] into the cache."""

copy_bytes: Callable[[Any, Any, Any, Any, Any], int] = intrinsic(_copy_bytes)
"""copy_bytes(target, at, source, start, count): copy, unchecked, and return at + count."""
