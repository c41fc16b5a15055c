"""Cooperative scheduling, so that a large write or a loading release holds no request up.

A thread's priority would not do. One with a low priority can lose its core while it holds the GIL
or the journal's lock, and then every request waits for that thread.
"""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, sleep

_TURN_SECONDS = 0.0004
_PAUSE_SECONDS = 0.00005
"""Enough for the event loop to take the core and the GIL, if a request is waiting."""
_LONGEST_WAIT_SECONDS = 0.001
"""So that the work still gets a quarter of the time when batches never stop."""


@contextmanager
def yielding_to(answering: threading.Lock) -> Iterator[None]:
    """Run this thread in short turns, and wait between them while that lock is held.

    The profiler's hook runs at every call, which reaches into libraries too.
    """
    turn_ends = perf_counter() + _TURN_SECONDS

    def take_turns(*_: object) -> None:
        nonlocal turn_ends
        if perf_counter() > turn_ends:
            sleep(_PAUSE_SECONDS)
            if answering.acquire(timeout=_LONGEST_WAIT_SECONDS):
                answering.release()
            turn_ends = perf_counter() + _TURN_SECONDS

    if sys.getprofile():  # A profiler's own hook could not be put back.
        yield
        return
    sys.setprofile(take_turns)
    try:
        yield
    finally:
        sys.setprofile(None)
