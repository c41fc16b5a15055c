"""Access to an object store, or any other file system that fsspec supports."""

import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem

from shortlist_index.errors import UnavailableError

_TRANSFERS = 8


class Bucket:
    """The objects under one fsspec URL, by name. A failure of the store is an UnavailableError."""

    def __init__(self, url: str) -> None:
        self.name = re.sub(r"(?<=://).*@|\?.*", "", url)
        """The URL, less any credentials."""
        with self._translating_errors(ImportError, ValueError):
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    def read(self, name: str) -> bytes | None:
        absent = FileNotFoundError, NotADirectoryError
        with suppress(*absent), self._translating_errors(*absent):
            return self._fs.cat_file(f"{self._root}/{name}")
        return None

    def create(self, name: str, content: bytes) -> bool:
        """Write an object unless it exists, and return whether it now holds this content.

        On S3 this is one conditional write.
        """
        try:
            with self._translating_errors():
                path = self._new_path(name)
                if isinstance(self._fs, LocalFileSystem):  # Its `pipe_file` checks, then writes.
                    with Path(path).open("xb") as file:
                        file.write(content)
                else:
                    self._fs.pipe_file(path, content, mode="create")
        except UnavailableError:  # Stores report conflicts differently, and replies get lost.
            if (found := self.read(name)) is None:
                raise
            return found == content
        return True

    def names(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError), self._translating_errors(FileNotFoundError):
            paths = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
            return [posixpath.basename(path.rstrip("/")) for path in paths]
        return []

    def delete(self, name: str) -> None:
        """Delete an object and everything under it."""
        with suppress(FileNotFoundError), self._translating_errors(FileNotFoundError):
            self._fs.rm(f"{self._root}/{name}", recursive=True)

    def upload(self, source: Path, folder: str, names: Iterable[str]) -> None:
        def put(name: str) -> None:
            self._fs.put_file(str(source / name), self._new_path(f"{folder}/{name}"))

        self._in_parallel(put, names)

    def download(self, folder: str, target: Path, names: Iterable[str]) -> None:
        """Copy objects into a local folder, skipping any that are missing."""

        def get(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._fs.get_file(f"{self._root}/{folder}/{name}", str(target / name))

        self._in_parallel(get, names)

    def _in_parallel(self, transfer: Callable[[str], None], names: Iterable[str]) -> None:
        with self._translating_errors(), ThreadPoolExecutor(_TRANSFERS) as threads:
            [*threads.map(transfer, names)]

    def _new_path(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if not self._fs.async_impl:  # Object stores have no folders, and would make a bucket.
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    @contextmanager
    def _translating_errors(self, *expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except expected:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            raise UnavailableError(f"The release store {self.name} failed: {error}") from None
