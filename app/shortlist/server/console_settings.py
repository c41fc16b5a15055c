"""The console's settings. They come from the environment, so a mounted app has them too."""

import os
import re
from collections.abc import Iterable

from shortlist_index.errors import InputError

IMAGE_ORIGINS, LABEL = "SHORTLIST_IMAGE_ORIGINS", "SHORTLIST_CONSOLE_LABEL"

_ORIGIN = re.compile(r"https?://[a-z0-9][a-z0-9.-]*(:[0-9]{1,5})?")


def image_origins(given: Iterable[str] = ()) -> list[str]:
    """The sites that the page may load items' pictures from: those given, or the variable's."""
    names = [*given] or os.environ.get(IMAGE_ORIGINS, "").split()
    origins = [name.lower().removesuffix("/") for name in names]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):  # It goes into the page's security policy.
            raise InputError(
                f"The image origin {origin!r:.80} must be a scheme and a host, with no path, "
                "such as https://cdn.example.com."
            )
    return origins


def label() -> str:
    """A few words that every view shows, such as "Staging"."""
    return os.environ.get(LABEL, "")
