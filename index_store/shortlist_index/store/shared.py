"""Releases in a store that several machines share, with checked copies in the home folder.

ID/...          a release's files; it exists once its manifest, which goes last, does
_unfinished/ID  claims the name while its files are uploaded or deleted
_live/N         each promotion creates the next number, so of two rivals one fails
"""

import math
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec
import xxhash

from shortlist_index.errors import InputError, ReleaseError, UnavailableError
from shortlist_index.store import manifest
from shortlist_index.store.bucket import Bucket
from shortlist_index.store.disk import claimed, locked, move_durably
from shortlist_index.store.manifest import MANIFEST, Manifest
from shortlist_index.store.releases import ReleaseStore, is_valid, previous_in

_POLL_SECONDS = 1
_ABANDONED_SECONDS = 86_400
_UNUSED_SECONDS = 60
"""A copy that was asked for more recently may be about to be held."""


class SharedStore(ReleaseStore):
    def __init__(self, home: Path, url: str) -> None:
        self._bucket = Bucket(url)
        self.home, self.root, self.place = home, home / "release-cache", self._bucket.name
        self._cache_lock = self.root / "_cache.lock"
        self._latest: tuple[int, list[str]] | None = None
        self._polled: tuple[float, object] = -math.inf, None

    def promoted(self) -> list[str]:
        return self._read_pointer()[1]

    def revision(self) -> object:
        """An outage counts as a change, so that whoever follows it reports the cause."""
        if time.monotonic() > self._polled[0] + _POLL_SECONDS:
            revision: object = None
            with suppress(UnavailableError):
                self._read_pointer()
                revision = self._latest
            self._polled = time.monotonic(), revision
        return self._polled[1]

    def ids(self) -> list[str]:
        found = {it: self._manifest(it) for it in self._bucket.names()}
        return [it for _, it in sorted((_created(text), it) for it, text in found.items() if text)]

    def folder(self, release_id: str) -> Path:
        return self._fetch(release_id, afresh=False)

    def verify(self, release_id: str) -> None:
        """The store's own copy. It also repairs the one in the home folder."""
        self._fetch(release_id, afresh=True)

    @contextmanager
    def peek(self, release_id: str, *names: str) -> Iterator[Path]:
        with TemporaryDirectory() as scratch:
            self._bucket.download(release_id, Path(scratch, release_id), names)
            yield Path(scratch, release_id)

    def promote(self, release_id: str, only_from: list[str] | None = None) -> bool:
        while True:
            number, promoted = self._read_pointer()
            if not (changed := self._after_promoting(promoted, release_id, only_from)):
                return False
            self._required_manifest(release_id)
            if self._point(number, changed):
                return True

    def rollback(self, expected: str | None = None) -> str:
        number, promoted = self._read_pointer()
        previous = previous_in(promoted, expected)
        if not self._point(number, promoted[1:]):
            raise UnavailableError("The live release was changed meanwhile, so it was left as is.")
        return previous

    def prune(self, candidates: list[str], spare_previous: bool = True) -> list[str]:
        """A server that holds one of them goes on with its own copy."""
        while True:
            number, promoted = self._read_pointer()
            unwanted = {*candidates} - {*promoted[: 1 + spare_previous]}
            pruned = [name for name in self.ids() if name in unwanted]
            if not pruned or self._point(number, [it for it in promoted if it not in pruned]):
                break
        for release_id in pruned:
            self._bucket.delete(f"_unfinished/{release_id}")
            self._bucket.create(f"_unfinished/{release_id}", b"0")
            self._bucket.delete(f"{release_id}/{MANIFEST}")
        for release_id in filter(is_valid, self._bucket.names("_unfinished")):
            since = self._bucket.read(f"_unfinished/{release_id}") or b""
            if since.isdigit() and time.time() > int(since) / 1e9 + _ABANDONED_SECONDS:
                self._let_go(release_id)
        with locked(self._cache_lock):
            self._evict(lambda copy: copy.name in pruned or _is_unused(copy))
        return pruned

    def _is_taken(self, release_id: str) -> bool:
        return bool(self._manifest(release_id) or self._bucket.read(f"_unfinished/{release_id}"))

    def _publish(self, draft: Path, release_id: str) -> None:
        text, taken = (draft / MANIFEST).read_bytes(), f"Release {release_id} exists already."
        if not self._bucket.create(f"_unfinished/{release_id}", b"%d" % time.time_ns()):
            raise InputError(f"{taken} Choose another --name.")
        try:
            if self._manifest(release_id):
                raise InputError(f"{taken} Choose another --name.")
            self._bucket.upload(draft, release_id, manifest.read_manifest(draft).checksums)
            self._bucket.create(f"{release_id}/{MANIFEST}", text)
        finally:
            with suppress(UnavailableError):  # Then it is left to `prune`.
                self._let_go(release_id)
        with locked(self._cache_lock):
            self._keep(draft, self._copy_of(release_id, text))

    def _let_go(self, release_id: str) -> None:
        if not self._manifest(release_id):
            self._bucket.delete(release_id)
        self._bucket.delete(f"_unfinished/{release_id}")

    def _read_pointer(self) -> tuple[int, list[str]]:
        """The first number that is free, and what the latest pointer says."""
        if self._latest is None:
            numbers = [int(it) for it in self._bucket.names("_live") if it.isdigit()]
            # From a few back, since on a plain file system a crash can leave one empty.
            self._latest = min(sorted(numbers)[-5:], default=1) - 1, []
        number, promoted = self._latest
        while (found := self._pointer_at(number + 1)) is not None:
            number, promoted = number + 1, found or promoted
            self._latest = number, promoted
        return number + 1, promoted

    def _pointer_at(self, number: int) -> list[str] | None:
        """A file system shows a file before its content, so an empty one is given a moment."""
        for _ in range(50):
            if (text := self._bucket.read(f"_live/{number:010}")) is None:
                return None
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(text, type=list[str])
            time.sleep(0.01)
        return []

    def _point(self, number: int, release_ids: list[str]) -> bool:
        return self._bucket.create(f"_live/{number:010}", msgspec.json.encode(release_ids))

    def _manifest(self, release_id: str) -> bytes | None:
        return self._bucket.read(f"{release_id}/{MANIFEST}") if is_valid(release_id) else None

    def _required_manifest(self, release_id: str) -> bytes:
        if not (text := self._manifest(release_id)):
            raise ReleaseError(f"There is no release named {release_id!r} in {self.place}.")
        return text

    def _copy_of(self, release_id: str, manifest_text: bytes) -> Path:
        """By its manifest, since a name can be used again after a prune."""
        return self.root / xxhash.xxh3_64_hexdigest(manifest_text) / release_id

    def _fetch(self, release_id: str, afresh: bool) -> Path:
        text = self._required_manifest(release_id)
        copy, draft = self._copy_of(release_id, text), self.root / "_fetching" / release_id
        with locked(self._cache_lock):  # One worker downloads, and the others find it done.
            if afresh or not copy.exists():
                self._evict(lambda other: other != copy and _is_unused(other))
                shutil.rmtree(draft.parent, ignore_errors=True)
                draft.mkdir(parents=True)
                try:
                    (draft / MANIFEST).write_bytes(text)
                    names = manifest.read_manifest(draft).checksums
                    self._bucket.download(release_id, draft, names)
                    manifest.verify(draft)
                    self._keep(draft, copy)
                finally:
                    shutil.rmtree(draft.parent)
            copy.parent.touch()
        return copy

    def _keep(self, draft: Path, copy: Path) -> None:
        try:
            manifest.verify(copy)
        except ReleaseError:
            shutil.rmtree(copy, ignore_errors=True)
            copy.parent.mkdir(exist_ok=True)
            move_durably(draft, copy)

    def _evict(self, is_unwanted: Callable[[Path], bool]) -> None:
        """Never one that a process holds."""
        for copy in [*filter(is_unwanted, self.root.glob("[!_]*/*"))]:
            with claimed(copy) as is_ours:
                if is_ours:
                    copy.parent.rename(self.root / f"_pruned.{copy.parent.name}")
        for remains in self.root.glob("_pruned.*"):
            shutil.rmtree(remains)


def _is_unused(copy: Path) -> bool:
    return time.time() > copy.parent.stat().st_mtime + _UNUSED_SECONDS


def _created(manifest_text: bytes) -> datetime:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(manifest_text, type=Manifest).created
    return datetime.min.replace(tzinfo=UTC)
