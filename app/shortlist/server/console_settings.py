"""The console's settings. They come from the environment, so a mounted app has them too."""

import os

LABEL = "SHORTLIST_CONSOLE_LABEL"


def label() -> str:
    """A few words that every view shows, such as "Staging"."""
    return os.environ.get(LABEL, "")
