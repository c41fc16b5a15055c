"""Request ids. Each names the scenario that answered, so an event that quotes one does too.

The form is `PROCESS.NUMBER.SCENARIO`, or `PROCESS.NUMBER` for a request that named none.
"""

import itertools
import os
import re
import secrets
from functools import cache

_FORM = re.compile(r"[0-9a-f]{16}\.[0-9]+(?:\.([A-Za-z0-9_.-]{1,64}))?")
_served = itertools.count()


def new_request_id(scenario: str | None = None) -> str:
    if scenario is None:
        return f"{_prefix(os.getpid())}.{next(_served)}"
    return f"{_prefix(os.getpid())}.{next(_served)}.{scenario}"


def scenario_of(request_id: str | None, unknown: str | None) -> str | None:
    """None for an answer with no scenario, and `unknown` for an id that is missing or not ours."""
    found = _FORM.fullmatch(request_id or "")
    return found[1] if found else unknown


@cache
def _prefix(process: int) -> str:
    """A random prefix for each process, since a backend's workers may be forks of one parent."""
    return secrets.token_hex(8)
