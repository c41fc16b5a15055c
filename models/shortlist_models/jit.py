"""How the loops of a build are compiled."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def jit(function: Function) -> Function:
    """Compile at first use, so that a server, which runs none of them, does not pay for it."""
    return cast(Function, numba.njit(cache=True, nogil=True)(function))
