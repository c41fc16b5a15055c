"""The local release store."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from shortlist_index.errors import InputError, ReleaseError, UnavailableError
from shortlist_index.store.disk import claimed, locked, locked_folder, move_durably
from shortlist_index.store.manifest import seal, verify

REINDEX, AUTOMATIC = "-reindex", "-auto"
"""Suffixes of a generated id: for a re-index, and for a build that a server started itself."""
_REBUILD = re.compile(rf"\d{{8}}-\d{{6}}-[0-9a-f]{{8}}({REINDEX})?({AUTOMATIC})?")
_SOURCE = "source.txt"
"""In a rebuild, the id of the release that it was built from."""
_RESERVE_BYTES = 128 << 10
"""Disk space kept in reserve: enough to open the journal and write the pointer."""


class ReleaseStore:
    """A home's folder of releases, and the pointer to the one that is live.

    A release is published by one rename and promoted by another, so a crash leaves no half-done
    state.
    """

    def __init__(self, home: Path) -> None:
        self.home = home
        self.root = home / "releases"
        self.place = str(home)
        """The location of the releases, as error messages give it."""
        self._pointer = self.root / "_live"

    def promoted(self) -> list[str]:
        """The live release's id, and then those that a rollback would return to, in turn."""
        listed = self._read_live()
        return listed[:1] + [name for name in listed[1:] if (self.root / name).is_dir()]

    def previous(self, expected: str | None = None) -> str:
        """The release that a rollback would return to."""
        return previous_in(self.promoted(), expected)

    def revision(self) -> object:
        """A value that changes with every promotion and rollback."""
        return self._pointer.stat().st_mtime_ns if self._pointer.exists() else 0, self._read_live()

    def live_folder(self) -> Path:
        if not (promoted := self.promoted()):
            raise ReleaseError(
                f"There is no live release in {self.place}. Build one with `shortlist train` or "
                "`shortlist import`, name another folder with --home, or start with none by "
                "`shortlist serve --empty`."
            )
        return self.folder(promoted[0])

    def ids(self) -> list[str]:
        """The ids of all releases, oldest first."""
        folders = [path for path in self.root.glob("*") if is_valid(path.name) and path.is_dir()]
        return [
            folder.name for folder in sorted(folders, key=lambda folder: folder.stat().st_mtime_ns)
        ]

    def folder(self, release_id: str) -> Path:
        if not (is_valid(release_id) and (self.root / release_id).is_dir()):
            raise ReleaseError(f"There is no release named {release_id!r} in {self.root}.")
        return self.root / release_id

    def verify(self, release_id: str) -> None:
        """Raises ReleaseError unless every file matches its checksum."""
        verify(self.folder(release_id))

    @contextmanager
    def peek(self, release_id: str, *names: str) -> Iterator[Path]:
        """Yield a folder with at least the named files, unverified. It is cheap in any store."""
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
        """Yield an empty folder, and publish it if the block ends well.

        One build runs at a time, except that an automatic one never blocks an operator's.
        """
        draft = self.root / f"_building{AUTOMATIC * is_automatic(release_id)}"
        with ExitStack() as claims:
            is_refused = is_automatic(release_id) and self.is_operator_building()
            with self._claim_lock():
                is_ours = not is_refused and claims.enter_context(self._claimed(draft))
            if not is_ours:
                raise UnavailableError(f"Another build is running in {self.home}. Wait for it.")
            self.new_id(release_id)  # Another build may have taken the name meanwhile.
            shutil.rmtree(draft, ignore_errors=True)  # What a killed build left.
            draft.mkdir()
            try:
                if is_rebuild(release_id):
                    (draft / _SOURCE).write_text("".join(self.promoted()[:1]))
                yield draft
                seal(draft, release_id)
                self._publish(draft, release_id)
            finally:
                shutil.rmtree(draft, ignore_errors=True)

    def is_operator_building(self) -> bool:
        with self._claim_lock(), claimed(self.root) as is_free:
            return not is_free

    def discard_drafts(self) -> bool:
        """Delete the drafts of killed builds, and return whether there were any."""
        found = False
        for draft in (self.root / "_building", self.root / f"_building{AUTOMATIC}"):
            if draft.exists():
                with self._claim_lock(), self._claimed(draft) as is_ours:
                    if is_ours and draft.exists():
                        shutil.rmtree(draft)
                        found = True
        return found

    def promote(self, release_id: str, only_from: list[str] | None = None) -> bool:
        """Make a release live, and return whether it did.

        A build passes `only_from`, the value of `promoted()` when it began. It is then not promoted
        over a release that has overtaken it.
        """
        with locked(self.root / "_live.lock"):
            if promoted := self._after_promoting(self.promoted(), release_id, only_from):
                self.folder(release_id)
                self._write_live(promoted)
        return bool(promoted)

    def rollback(self, expected: str | None = None) -> str:
        """Return to the previous release, and give its id."""
        with locked(self.root / "_live.lock"):
            previous = previous_in(promoted := self.promoted(), expected)
            self._write_live(promoted[1:])
        return previous

    def prune(self, candidates: list[str], spare_previous: bool = True) -> list[str]:
        """Delete the candidates that are not live, previous or in use, and return their ids."""
        self.discard_drafts()
        with locked(self.root / "_live.lock"):
            pruned = [path.name.removeprefix("_pruned.") for path in self.root.glob("_pruned.*")]
            for release_id in pruned:  # An earlier prune was interrupted.
                shutil.rmtree(self.root / f"_pruned.{release_id}")
            unwanted = {*candidates} - {*self.promoted()[: 1 + spare_previous]}
            for release_id in [name for name in self.ids() if name in unwanted]:
                with claimed(self.folder(release_id)) as is_ours:
                    if is_ours:
                        remains = self.root / f"_pruned.{release_id}"
                        shutil.rmtree(self.folder(release_id).rename(remains))
                        pruned.append(release_id)
            if (promoted := self.promoted()) != self._read_live():  # Last, as it takes room.
                self._write_live(promoted)
        return pruned

    @contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Free the room that is set aside so that a rollback works on a full disk."""
        reserve = self.root / "_reserve"
        reserve.unlink(missing_ok=True)
        try:
            yield
        finally:
            with suppress(OSError):
                reserve.write_bytes(bytes(_RESERVE_BYTES))

    def _after_promoting(
        self, promoted: list[str], release_id: str, only_from: list[str] | None
    ) -> list[str] | None:
        """The new value of `promoted()`, or None if another release has overtaken this build."""
        if only_from is not None and promoted:
            live, *earlier = promoted
            is_overtaken = [live] != only_from[:1]
            if is_overtaken and (
                is_rebuild(release_id) or not self._is_rebuilt_from(live, only_from)
            ):
                return None
            if _is_reindex(live) and earlier == [self._source(live)]:
                earlier = []
            # A re-index takes its source's place, unless there is nothing else to roll back to.
            promoted = earlier if earlier and _is_reindex(release_id) else [live, *earlier]
        return [release_id, *(name for name in promoted if name != release_id)]

    def _is_rebuilt_from(self, release_id: str, before: list[str]) -> bool:
        """Whether a chain of rebuilds leads to this release from `before[0]`."""
        while is_rebuild(release_id) and release_id not in before:
            release_id = self._source(release_id)
        return [release_id] == before[:1]

    def _source(self, release_id: str) -> str:
        """The id of the release that a rebuild was built from, or "" if it is unknown."""
        with suppress(ReleaseError, FileNotFoundError), self.peek(release_id, _SOURCE) as folder:
            return (folder / _SOURCE).read_text(errors="replace")
        return ""

    def _claim_lock(self) -> AbstractContextManager[None]:
        """Serialise attempts to claim, so that a mere check is never mistaken for a build."""
        self.root.mkdir(parents=True, exist_ok=True)
        return locked_folder(self.home)

    def _claimed(self, draft: Path) -> AbstractContextManager[bool]:
        """Try to claim the right to write in a draft folder."""
        if not draft.name.endswith(AUTOMATIC):
            return claimed(self.root)
        (lock := self.root / "_automatic.lock").touch()
        return claimed(lock)

    def _is_taken(self, release_id: str) -> bool:
        return (self.root / release_id).exists()

    def _publish(self, draft: Path, release_id: str) -> None:
        move_durably(draft, self.root / release_id)

    def _read_live(self) -> list[str]:
        return self._pointer.read_text(errors="replace").split() if self._pointer.exists() else []

    def _write_live(self, release_ids: list[str]) -> None:
        draft = self.root / "_live.new"
        with self.using_reserve():
            draft.write_text("".join(f"{name}\n" for name in release_ids))
            move_durably(draft, self._pointer)


def previous_in(promoted: list[str], expected: str | None) -> str:
    if len(promoted) < 2:
        raise ReleaseError(
            "There is no earlier release to roll back to. `shortlist releases promote` takes any "
            "that `shortlist releases list` shows."
        )
    if expected not in (None, promoted[1]):
        raise ReleaseError(f"The previous release is now {promoted[1]}. Reload the list.")
    return promoted[1]


def is_rebuild(release_id: str) -> bool:
    """Whether a release is a re-index or a server's own retrain. Neither reads input files."""
    return _is_reindex(release_id) or is_automatic(release_id)


def is_automatic(release_id: str) -> bool:
    return bool((parts := _REBUILD.fullmatch(release_id)) and parts[2])


def _is_reindex(release_id: str) -> bool:
    return bool((parts := _REBUILD.fullmatch(release_id)) and parts[1])


def is_valid(release_id: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", release_id) is not None
