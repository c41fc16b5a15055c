"""The folder of releases, and the pointer to the one that is live."""

import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.manifest import seal


class ReleaseStore:
    """Each release appears by one rename and goes live by another, so a crash changes nothing."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.root = home / "releases"
        self._pointer = self.root / "_live"

    def live_folder(self) -> Path:
        if not self._pointer.exists():
            raise ReleaseError(
                f"There is no live release in {self.home}. Build one with `shortlist train` or "
                "`shortlist import`, or name another folder with --home."
            )
        return self.folder(self._pointer.read_text(errors="replace").strip())

    def folder(self, release_id: str) -> Path:
        if not (_is_valid(release_id) and (self.root / release_id).is_dir()):
            raise ReleaseError(f"There is no release named {release_id!r} in {self.root}.")
        return self.root / release_id

    def new_id(self, name: str | None = None) -> str:
        """Check the name that a build was given, or make one."""
        if name is None:
            return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        if not _is_valid(name):
            raise InputError(
                f"--name {name!r} must be 1 to 64 letters, digits, dots, dashes or underscores, "
                "and start with a letter or digit."
            )
        if (self.root / name).exists():
            raise InputError(f"Release {name} exists already. Choose another --name.")
        return name

    @contextmanager
    def building(self, release_id: str) -> Iterator[Path]:
        """Yield an empty folder, and publish it if the block ends well. One build at a time."""
        self.root.mkdir(parents=True, exist_ok=True)
        draft = self.root / "_building"
        with _opened(self.root) as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another build is running in {self.home}. Wait for it.") from None
            shutil.rmtree(draft, ignore_errors=True)  # What a killed build left.
            draft.mkdir()
            try:
                yield draft
                seal(draft, release_id)
                _move_durably(draft, self.root / release_id)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def promote(self, release_id: str) -> None:
        draft = self.root / f"_live.{os.getpid()}"
        draft.write_text(f"{self.folder(release_id).name}\n")
        _move_durably(draft, self._pointer)


def _is_valid(release_id: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", release_id) is not None


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _move_durably(source: Path, target: Path) -> None:
    for path in [*source.rglob("*"), source]:
        _sync(path)
    source.replace(target)
    _sync(target.parent)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)
