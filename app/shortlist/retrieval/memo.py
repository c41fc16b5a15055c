"""Memoisation within one page, whose rows mostly have the same user and the same seeds."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, TypeVarTuple

from shortlist_models.onnx.feeds import UserState

Result = TypeVar("Result")
Arguments = TypeVarTuple("Arguments")


class Memo:
    """The results of the calls that one page has made. A lone request keeps none."""

    def __init__(self, keeps_results: bool = True) -> None:
        self._results: dict[Hashable, Any] | None = {} if keeps_results else None

    def call(
        self, key: Hashable, function: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """`key` stands for the arguments."""
        if self._results is None:
            return function(*arguments)
        if (result := self._results.get((function, key))) is None:
            result = self._results[function, key] = function(*arguments)
        return result


NO_MEMO = Memo(keeps_results=False)


def key_of(user: UserState) -> Hashable:
    """Equal only for states that a model cannot tell apart."""
    items = user.history.tobytes(), user.weights.tobytes(), user.seeds.tobytes()
    return user.id, user.row, repr(user.context), items
