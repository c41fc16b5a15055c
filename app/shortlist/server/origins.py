"""The web origins that a server trusts. They come from the environment, as a mounted app's must."""

import os
import re
from collections.abc import Iterable

from shortlist_index.errors import InputError

ALLOWED_ORIGINS = "SHORTLIST_ALLOW_ORIGINS"
"""The sites whose pages may call the API."""
IMAGE_ORIGINS = "SHORTLIST_IMAGE_ORIGINS"
"""The sites that the console may load items' pictures from."""

_ORIGIN = re.compile(r"https?://[a-z0-9][a-z0-9.-]*(:[0-9]{1,5})?")
_USUAL_PORTS = {"http": ":80", "https": ":443"}


def origins(variable: str) -> list[str]:
    return [*map(_as_sent, os.environ.get(variable, "").split())]


def set_origins(variable: str, given: Iterable[str] | None) -> None:
    """Hand an option's values to the workers. With none, the variable's own are only checked."""
    os.environ[variable] = " ".join(map(_as_sent, given or origins(variable)))


def _as_sent(name: str) -> str:
    """As a browser spells it in the `Origin` header."""
    origin = name.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):  # It goes into headers.
        raise InputError(
            f"The origin {origin!r:.80} must be a scheme and a host, with no path and no wildcard, "
            "such as https://www.example.com."
        )
    return origin.removesuffix(_USUAL_PORTS[origin.partition(":")[0]])
