"""The folder of releases, and the pointer to the one that is live."""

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
"""What follows the generated id of a re-index, and then that of a build that a server started."""
_REBUILD = re.compile(rf"\d{{8}}-\d{{6}}-[0-9a-f]{{8}}({REINDEX})?({AUTOMATIC})?")
_SOURCE = "source.txt"
"""In a rebuild, the id of the release that it was built from."""
_RESERVE_BYTES = 128 << 10
"""Enough to open the journal and write the pointer."""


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
        listed = self._listed()
        return listed[:1] + [name for name in listed[1:] if (self.root / name).is_dir()]

    def previous(self, expected: str | None = None) -> str:
        """The release that a rollback would return to."""
        return previous_in(self.promoted(), expected)

    def revision(self) -> object:
        """It changes with every promotion and rollback."""
        return self._pointer.stat().st_mtime_ns if self._pointer.exists() else 0, self._listed()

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
        """Yield an empty folder, and publish it if the block ends well.

        One build runs at a time, except that an automatic one never blocks an operator's.
        """
        draft = self.root / f"_building{AUTOMATIC * is_automatic(release_id)}"
        with ExitStack() as claims:
            is_refused = is_automatic(release_id) and self.is_operator_building()
            with self._turn_to_claim():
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
        with self._turn_to_claim(), claimed(self.root) as is_free:
            return not is_free

    def discard_drafts(self) -> bool:
        """Delete what killed builds left. Says if there was any."""
        found = False
        for draft in (self.root / "_building", self.root / f"_building{AUTOMATIC}"):
            if draft.exists():
                with self._turn_to_claim(), self._claimed(draft) as is_ours:
                    if is_ours and draft.exists():
                        shutil.rmtree(draft)
                        found = True
        return found

    def promote(self, release_id: str, only_from: list[str] | None = None) -> bool:
        """A build passes what `promoted` gave as it began. Says if the release is now live."""
        with locked(self.root / "_live.lock"):
            if promoted := self._after_promoting(self.promoted(), release_id, only_from):
                self.folder(release_id)
                self._point_at(promoted)
        return bool(promoted)

    def rollback(self, expected: str | None = None) -> str:
        """Return to the previous release, and give its id."""
        with locked(self.root / "_live.lock"):
            previous = previous_in(promoted := self.promoted(), expected)
            self._point_at(promoted[1:])
        return previous

    def prune(self, candidates: list[str], spare_previous: bool = True) -> list[str]:
        """Delete those that are not live, previous or held by a process. Returns which it did."""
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
            if (promoted := self.promoted()) != self._listed():  # Last, as it takes room.
                self._point_at(promoted)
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
        """None if a build began at `only_from`, and has been overtaken since."""
        if only_from is not None and promoted:
            live, *earlier = promoted
            is_overtaken = [live] != only_from[:1]
            if is_overtaken and (is_rebuild(release_id) or not self._descends(live, only_from)):
                return None
            if _is_reindex(live) and earlier == [self._source(live)]:
                earlier = []
            # A re-index takes its source's place, unless there is nothing else to roll back to.
            promoted = earlier if earlier and _is_reindex(release_id) else [live, *earlier]
        return [release_id, *(name for name in promoted if name != release_id)]

    def _descends(self, release_id: str, before: list[str]) -> bool:
        """Whether it came by rebuilds alone from what was live when `promoted` gave `before`."""
        while is_rebuild(release_id) and release_id not in before:
            release_id = self._source(release_id)
        return [release_id] == before[:1]

    def _source(self, release_id: str) -> str:
        """Empty if it is not known."""
        with suppress(ReleaseError, FileNotFoundError), self.peek(release_id, _SOURCE) as folder:
            return (folder / _SOURCE).read_text(errors="replace")
        return ""

    def _turn_to_claim(self) -> AbstractContextManager[None]:
        """Claims are tried in turn, so that one who only looks is never taken for a build."""
        self.root.mkdir(parents=True, exist_ok=True)
        return locked_folder(self.home)

    def _claimed(self, draft: Path) -> AbstractContextManager[bool]:
        """The right to write in a draft folder."""
        if not draft.name.endswith(AUTOMATIC):
            return claimed(self.root)
        (lock := self.root / "_automatic.lock").touch()
        return claimed(lock)

    def _is_taken(self, release_id: str) -> bool:
        return (self.root / release_id).exists()

    def _publish(self, draft: Path, release_id: str) -> None:
        move_durably(draft, self.root / release_id)

    def _listed(self) -> list[str]:
        return self._pointer.read_text(errors="replace").split() if self._pointer.exists() else []

    def _point_at(self, release_ids: list[str]) -> None:
        draft = self.root / "_live.new"
        with self.using_reserve():
            draft.write_text("".join(f"{it}\n" for it in release_ids))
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
    """A re-index, or a server's own retrain: it read no files."""
    return _is_reindex(release_id) or is_automatic(release_id)


def is_automatic(release_id: str) -> bool:
    return bool((parts := _REBUILD.fullmatch(release_id)) and parts[2])


def _is_reindex(release_id: str) -> bool:
    return bool((parts := _REBUILD.fullmatch(release_id)) and parts[1])


def is_valid(release_id: str) -> bool:
    return re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", release_id) is not None
