"""The choice of release store: the home folder, or the shared store in SHORTLIST_RELEASES."""

import os
from pathlib import Path

from shortlist_index.errors import InputError
from shortlist_index.store.releases import ReleaseStore

RELEASES_URL = "SHORTLIST_RELEASES"


def shared_url() -> str:
    return os.environ.get(RELEASES_URL, "").strip()


def open_store(home: Path) -> ReleaseStore:
    if not (url := shared_url()):
        return ReleaseStore(home)
    try:
        from shortlist_index.store.shared import SharedStore

        return SharedStore(home, url)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{RELEASES_URL} cannot be used: {error}. It takes an fsspec URL, such as "
            "s3://bucket/releases, which needs pip install '.[s3]'."
        ) from None
