"""The manifest of a release, which lists its files and their checksums."""

import hashlib
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import msgspec
import xxhash

from shortlist_index.errors import ReleaseError
from shortlist_index.store.files import load_json, save_json

FORMAT = 2
MANIFEST = "manifest.json"

_PathInside = Annotated[str, msgspec.Meta(pattern=r"^(?!/|(.*/)?\.\.(/|$))[^\x00-\x1f]+\Z")]


class _Header(msgspec.Struct, frozen=True):
    """The part of a manifest that every format has, so that it can be checked first."""

    format: int


class Manifest(_Header, frozen=True):
    """The contents of a release's manifest.json."""

    id: str
    created: datetime
    checksums: dict[_PathInside, str]
    """XXH3-128 of each file, by its path in the release."""


def seal(folder: Path, release_id: str) -> None:
    """Write the manifest of everything in the folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    checksums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    created = datetime.now(UTC)
    save_json(folder / MANIFEST, Manifest(FORMAT, release_id, created, checksums))


def read_manifest(folder: Path) -> Manifest:
    try:
        found = load_json(folder / MANIFEST, _Header).format
        if found > FORMAT:
            raise ReleaseError(
                f"Release {folder.name} has format {found}, and this Shortlist reads formats "
                f"up to {FORMAT}. Upgrade Shortlist."
            )
        return load_json(folder / MANIFEST, Manifest)
    except (OSError, ValueError, RecursionError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from error


def verify(folder: Path) -> Manifest:
    """Return the manifest, once every file has matched it."""
    manifest = read_manifest(folder)
    for name, expected in manifest.checksums.items():
        try:
            found = _checksum(folder / name)
        except OSError as error:
            raise _damaged(folder, f"{name} cannot be read ({error.strerror})") from error
        if found != expected:
            raise _damaged(folder, f"{name} does not match its checksum")
    return manifest


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def _damaged(folder: Path, cause: str) -> ReleaseError:
    return ReleaseError(
        f"Release {folder.name} is damaged: {cause}. Restore it from a copy, or build a new one."
    )
