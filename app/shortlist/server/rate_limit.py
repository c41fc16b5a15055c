"""A rate limit for each user, by the generic cell rate algorithm."""

import math
import threading
from collections.abc import Callable
from time import monotonic

from starlette.exceptions import HTTPException


class RateLimit:
    """Lets each user do `burst` things at once, and then `per_second`, in this process."""

    def __init__(
        self, things: str, per_second: int, burst: int, clock: Callable[[], float] = monotonic
    ) -> None:
        self._detail = f"A token allows {per_second} {things} a second, after the first {burst:,}."
        self._interval, self._window, self._clock = 1 / per_second, burst / per_second, clock
        self._lock = threading.Lock()
        self._paid_off: dict[str, float] = {}
        """When each user will have their whole burst again. That is at most a window away."""
        self._earlier: dict[str, float] = {}
        """The same, from the last window. Those before it are forgotten."""
        self._window_end = -math.inf

    def spend(self, user: str, count: int = 1) -> None:
        """Raises HTTPException, and spends nothing, if that would pass the limit."""
        with self._lock:
            now = self._clock()
            if now >= self._window_end:
                self._earlier, self._paid_off = self._paid_off, {}
                self._window_end = now + self._window
            paid_off = self._paid_off.get(user) or self._earlier.get(user, now)
            owed = max(paid_off - now, 0) + count * self._interval
            if owed > self._window:
                wait = math.ceil(owed - self._window)
                raise HTTPException(429, self._detail, {"Retry-After": str(wait)})
            self._paid_off[user] = now + owed
