"""The shared release store. Its objects are:

ID/...          a release's files; the manifest is written last, and marks it as complete
_unfinished/ID  claims the name while its files are uploaded or deleted
_live/N         the live pointer; a promotion creates the next N, so only one of two rivals wins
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
"""A copy that was fetched more recently than this may be about to get a Hold, so it stays."""


class SharedStore(ReleaseStore):
    """Releases in an object store that several machines share, cached in the home folder."""

    def __init__(self, home: Path, url: str) -> None:
        self._bucket = Bucket(url)
        self.home, self.root, self.place = home, home / "release-cache", self._bucket.name
        self._cache_lock = self.root / "_cache.lock"
        self._latest: tuple[int, list[str]] | None = None
        self._polled: tuple[float, object] = -math.inf, None

    def promoted(self) -> list[str]:
        return self._read_pointer()[1]

    def revision(self) -> object:
        """An outage counts as a change, so that the release watcher looks and reports the cause."""
        if time.monotonic() > self._polled[0] + _POLL_SECONDS:
            revision: object = None
            with suppress(UnavailableError):
                self._read_pointer()
                revision = self._latest
            self._polled = time.monotonic(), revision
        return self._polled[1]

    def ids(self) -> list[str]:
        found = {name: self._manifest(name) for name in self._bucket.names()}
        return [
            name
            for _, name in sorted((_created(text), name) for name, text in found.items() if text)
        ]

    def folder(self, release_id: str) -> Path:
        return self._fetch(release_id, afresh=False)

    def verify(self, release_id: str) -> None:
        """Download and verify the store's own copy. This also repairs the cached copy."""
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
            if self._write_pointer(number, changed):
                return True

    def rollback(self, expected: str | None = None) -> str:
        number, promoted = self._read_pointer()
        previous = previous_in(promoted, expected)
        if not self._write_pointer(number, promoted[1:]):
            raise UnavailableError("The live release was changed meanwhile, so it was left as is.")
        return previous

    def prune(self, candidates: list[str], spare_previous: bool = True) -> list[str]:
        """Delete releases from the store. A server that uses one keeps its cached copy."""
        while True:
            number, promoted = self._read_pointer()
            unwanted = {*candidates} - {*promoted[: 1 + spare_previous]}
            pruned = [name for name in self.ids() if name in unwanted]
            if not pruned or self._write_pointer(
                number, [kept for kept in promoted if kept not in pruned]
            ):
                break
        for release_id in pruned:
            self._bucket.delete(f"_unfinished/{release_id}")
            self._bucket.create(f"_unfinished/{release_id}", b"0")
            self._bucket.delete(f"{release_id}/{MANIFEST}")
        for release_id in filter(is_valid, self._bucket.names("_unfinished")):
            since = self._bucket.read(f"_unfinished/{release_id}") or b""
            if since.isdigit() and time.time() > int(since) / 1e9 + _ABANDONED_SECONDS:
                self._drop_claim(release_id)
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
                self._drop_claim(release_id)
        with locked(self._cache_lock):
            self._add_to_cache(draft, self._cache_path(release_id, text))

    def _drop_claim(self, release_id: str) -> None:
        if not self._manifest(release_id):
            self._bucket.delete(release_id)
        self._bucket.delete(f"_unfinished/{release_id}")

    def _read_pointer(self) -> tuple[int, list[str]]:
        """The next free pointer number, and the release ids in the latest pointer."""
        if self._latest is None:
            numbers = [int(name) for name in self._bucket.names("_live") if name.isdigit()]
            # From a few back, since on a plain file system a crash can leave one empty.
            self._latest = min(sorted(numbers)[-5:], default=1) - 1, []
        number, promoted = self._latest
        while (found := self._pointer_at(number + 1)) is not None:
            number, promoted = number + 1, found or promoted
            self._latest = number, promoted
        return number + 1, promoted

    def _pointer_at(self, number: int) -> list[str] | None:
        """Read one pointer. A file can appear before its content, so an empty one is retried."""
        for _ in range(50):
            if (text := self._bucket.read(f"_live/{number:010}")) is None:
                return None
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode(text, type=list[str])
            time.sleep(0.01)
        return []

    def _write_pointer(self, number: int, release_ids: list[str]) -> bool:
        return self._bucket.create(f"_live/{number:010}", msgspec.json.encode(release_ids))

    def _manifest(self, release_id: str) -> bytes | None:
        return self._bucket.read(f"{release_id}/{MANIFEST}") if is_valid(release_id) else None

    def _required_manifest(self, release_id: str) -> bytes:
        if not (text := self._manifest(release_id)):
            raise ReleaseError(f"There is no release named {release_id!r} in {self.place}.")
        return text

    def _cache_path(self, release_id: str, manifest_text: bytes) -> Path:
        """The cache is keyed on the manifest, since a name can be reused after a prune."""
        return self.root / xxhash.xxh3_64_hexdigest(manifest_text) / release_id

    def _fetch(self, release_id: str, afresh: bool) -> Path:
        text = self._required_manifest(release_id)
        copy, draft = self._cache_path(release_id, text), self.root / "_fetching" / release_id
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
                    self._add_to_cache(draft, copy)
                finally:
                    shutil.rmtree(draft.parent)
            copy.parent.touch()
        return copy

    def _add_to_cache(self, draft: Path, copy: Path) -> None:
        try:
            manifest.verify(copy)
        except ReleaseError:
            shutil.rmtree(copy, ignore_errors=True)
            copy.parent.mkdir(exist_ok=True)
            move_durably(draft, copy)

    def _evict(self, is_unwanted: Callable[[Path], bool]) -> None:
        """Delete the unwanted copies from the cache, except those that a process holds."""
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
