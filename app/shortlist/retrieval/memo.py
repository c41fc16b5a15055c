"""Memoisation within one page, whose rows mostly have the same user and the same seeds."""

import operator
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar, TypeVarTuple

import numpy as np

from shortlist_models.onnx.feeds import UserState

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")

_LONGEST_COMPARED = 2000
"""A longer array is mostly a stored history, which the rows share as one object."""


class Memo(Protocol):
    """Calls a function, or gives the result of an earlier call with the same arguments."""

    def __call__(
        self, function: Callable[[*Arguments], Result], /, *arguments: *Arguments
    ) -> Result: ...


NO_MEMO: Memo = operator.call
"""A lone request keeps no results."""


def new_memo() -> Memo:
    calls: dict[Hashable, tuple[Any, object]] = {}

    def call(function: Callable[[*Arguments], Result], /, *arguments: *Arguments) -> Result:
        key = function, *map(key_of, arguments)
        if key not in calls:  # The arguments are kept, so that no other object gets their ids.
            calls[key] = function(*arguments), arguments
        result: Result = calls[key][0]
        return result

    return call


def key_of(value: object) -> Hashable:
    """Equal only for values that no function can tell apart. A user's state counts in full."""
    if isinstance(value, np.ndarray):
        return value.tobytes() if len(value) <= _LONGEST_COMPARED else id(value)
    if isinstance(value, UserState):
        return (*map(key_of, value),)
    if isinstance(value, tuple):  # A record from an earlier call, which is the same object.
        return id(value)
    return repr(value)
