"""Arrays with room to grow."""

from typing import Any, TypeVar

import numpy as np

Array = TypeVar("Array", bound=np.ndarray[Any, Any])


def grown(array: Array, size: int) -> Array:
    """The same array if it is writable and long enough, or else a copy with zeros after it."""
    if len(array) >= size and array.flags.writeable:
        return array
    size = max(size, len(array))
    larger = np.zeros((size + size // 4 + 64, *array.shape[1:]), array.dtype)
    larger[: len(array)] = array
    return larger  # type: ignore[return-value]
