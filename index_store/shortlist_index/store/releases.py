"""The folder of releases, and the pointer to the one that is live."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from shortlist_index.errors import InputError, ReleaseError, UnavailableError
from shortlist_index.store.disk import claimed, locked, move_durably
from shortlist_index.store.manifest import seal, verify


class ReleaseStore:
    """Each release appears by one rename and goes live by another, so a crash changes nothing."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.root = home / "releases"
        self.place = str(home)
        """Where messages say that the releases are."""
        self._pointer = self.root / "_live"

    def promoted(self) -> list[str]:
        """The live release's id, and then those that a rollback would return to, in turn."""
        return self._pointer.read_text(errors="replace").split() if self._pointer.exists() else []

    def revision(self) -> object:
        """It changes with every promotion and rollback."""
        return self._pointer.stat().st_mtime_ns if self._pointer.exists() else 0, self.promoted()

    def live_folder(self) -> Path:
        if not (promoted := self.promoted()):
            raise ReleaseError(
                f"There is no live release in {self.place}. Build one with `shortlist train` or "
                "`shortlist import`, name another folder with --home, or start with none by "
                "`shortlist serve --empty`."
            )
        return self.folder(promoted[0])

    def ids(self) -> list[str]:
        """Oldest first."""
        folders = [it for it in self.root.glob("*") if is_valid(it.name) and it.is_dir()]
        return [it.name for it in sorted(folders, key=lambda it: it.stat().st_mtime_ns)]

    def folder(self, release_id: str) -> Path:
        if not (is_valid(release_id) and (self.root / release_id).is_dir()):
            raise ReleaseError(f"There is no release named {release_id!r} in {self.root}.")
        return self.root / release_id

    def verify(self, release_id: str) -> None:
        """Raises ReleaseError unless every file matches its checksum."""
        verify(self.folder(release_id))

    @contextmanager
    def peek(self, release_id: str, *names: str) -> Iterator[Path]:
        """A folder with at least those of its files, unchecked, which is cheap in any store."""
        yield self.folder(release_id)

    def new_id(self, name: str | None = None) -> str:
        """Check the name that a build was given, or make one."""
        if name is None:
            return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(4)}"
        if not is_valid(name):
            raise InputError(
                f"--name {name!r} must be 1 to 64 letters, digits, dots, dashes or underscores, "
                "and start with a letter or digit."
            )
        if self._is_taken(name):
            raise InputError(f"Release {name} exists already. Choose another --name.")
        return name

    @contextmanager
    def building(self, release_id: str) -> Iterator[Path]:
        """Yield an empty folder, and publish it if the block ends well. One build at a time."""
        self.root.mkdir(parents=True, exist_ok=True)
        draft = self.root / "_building"
        with claimed(self.root) as is_ours:
            if not is_ours:
                raise UnavailableError(f"Another build is running in {self.home}. Wait for it.")
            self.new_id(release_id)  # Another build may have taken the name meanwhile.
            shutil.rmtree(draft, ignore_errors=True)  # What a killed build left.
            draft.mkdir()
            try:
                yield draft
                seal(draft, release_id)
                self._publish(draft, release_id)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def promote(self, release_id: str, only_from: list[str] | None = None) -> bool:
        """Given `only_from`, do nothing if `promoted` has changed from that. Says if it acted."""
        with self._pointing() as promoted:
            if only_from is not None and promoted[:1] != only_from[:1]:
                return False
            others = [it for it in promoted if it != release_id]
            self._point_at([self.folder(release_id).name, *others])
        return True

    def promote_verified(self, release_id: str) -> None:
        """For one that was built some time ago, and may have been damaged since."""
        self.verify(release_id)
        self.promote(release_id)

    def rollback(self, expected: str | None = None) -> str:
        """Return to the release that was live before, once it has passed its checksums."""
        with self._pointing() as promoted:
            self._check_previous(promoted, expected)
            self._point_at(promoted[1:])
        return promoted[1]

    def prune(self, candidates: list[str]) -> list[str]:
        """Delete those that are not live, previous or held by a process. Returns which it did."""
        pruned = []
        with self._pointing() as promoted:
            for release_id in [it for it in self.ids() if it in {*candidates} - {*promoted[:2]}]:
                with claimed(self.folder(release_id)) as is_ours:
                    if is_ours:
                        self.folder(release_id).rename(self.root / f"_pruned.{release_id}")
                        pruned.append(release_id)
            if pruned:
                self._point_at([it for it in promoted if it not in pruned])
            for remains in self.root.glob("_pruned.*"):
                shutil.rmtree(remains)
        with claimed(self.root) as is_ours:
            if is_ours:
                shutil.rmtree(self.root / "_building", ignore_errors=True)
        return pruned

    def _check_previous(self, promoted: list[str], expected: str | None) -> None:
        if len(promoted) < 2:
            raise ReleaseError("There is no earlier release to roll back to.")
        if expected not in (None, promoted[1]):
            raise ReleaseError(f"The previous release is now {promoted[1]}. Reload the list.")
        self.verify(promoted[1])

    def _is_taken(self, release_id: str) -> bool:
        return (self.root / release_id).exists()

    def _publish(self, draft: Path, release_id: str) -> None:
        move_durably(draft, self.root / release_id)

    @contextmanager
    def _pointing(self) -> Iterator[list[str]]:
        with locked(self.root / "_live.lock"):
            yield [it for it in self.promoted() if (self.root / it).is_dir()]

    def _point_at(self, release_ids: list[str]) -> None:
        draft = self.root / "_live.new"
        draft.write_text("".join(f"{it}\n" for it in release_ids))
        move_durably(draft, self._pointer)


def is_valid(release_id: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", release_id) is not None
