"""Objects under one fsspec URL, by name. A store that fails raises UnavailableError."""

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
    def __init__(self, url: str) -> None:
        self.name = re.sub(r"(?<=://).*@|\?.*", "", url)
        """The URL, less any credentials."""
        with self._reaching(ImportError, ValueError):
            self._fs, root = fsspec.url_to_fs(url, use_listings_cache=False)
        self._root = root.rstrip("/")

    def read(self, name: str) -> bytes | None:
        absent = FileNotFoundError, NotADirectoryError
        with suppress(*absent), self._reaching(*absent):
            return self._fs.cat_file(f"{self._root}/{name}")
        return None

    def create(self, name: str, content: bytes) -> bool:
        """Unless it exists: on S3, one conditional write. Says if it holds that now."""
        try:
            with self._reaching():
                path = self._new_path(name)
                if isinstance(self._fs, LocalFileSystem):  # Its `pipe_file` checks, then writes.
                    with Path(path).open("xb") as file:
                        file.write(content)
                else:
                    self._fs.pipe_file(path, content, mode="create")
        except UnavailableError:  # Stores word a refusal differently, and an answer can be lost.
            if (found := self.read(name)) is None:
                raise
            return found == content
        return True

    def names(self, folder: str = "") -> list[str]:
        with suppress(FileNotFoundError), self._reaching(FileNotFoundError):
            paths = self._fs.ls(f"{self._root}/{folder}".rstrip("/"), detail=False)
            return [posixpath.basename(it.rstrip("/")) for it in paths]
        return []

    def delete(self, name: str) -> None:
        """With everything under it."""
        with suppress(FileNotFoundError), self._reaching(FileNotFoundError):
            self._fs.rm(f"{self._root}/{name}", recursive=True)

    def upload(self, source: Path, folder: str, names: Iterable[str]) -> None:
        def put(name: str) -> None:
            self._fs.put_file(str(source / name), self._new_path(f"{folder}/{name}"))

        self._each(put, names)

    def download(self, folder: str, target: Path, names: Iterable[str]) -> None:
        """Those that are missing are left out."""

        def get(name: str) -> None:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._fs.get_file(f"{self._root}/{folder}/{name}", str(target / name))

        self._each(get, names)

    def _each(self, transfer: Callable[[str], None], names: Iterable[str]) -> None:
        with self._reaching(), ThreadPoolExecutor(_TRANSFERS) as threads:
            [*threads.map(transfer, names)]

    def _new_path(self, name: str) -> str:
        path = f"{self._root}/{name}"
        if not self._fs.async_impl:  # Object stores have no folders, and would make a bucket.
            self._fs.makedirs(posixpath.dirname(path), exist_ok=True)
        return path

    @contextmanager
    def _reaching(self, *expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except expected:
            raise
        except Exception as error:  # Each store's client has errors of its own.
            raise UnavailableError(f"The release store {self.name} failed: {error}") from None
