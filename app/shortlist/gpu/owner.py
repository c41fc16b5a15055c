"""The process that owns the GPU, and a worker's connection to it."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import xxhash
from cachetools import LRUCache

from shortlist.gpu.executor import GpuExecutor, TowerPlacement
from shortlist_index.arrays import Floats, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import DeviceError
from shortlist_index.search.backend import Backend
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_models.onnx.session import Inputs

_FILTER_BYTES = 512 << 20


class _SearchByDigest(NamedTuple):
    """A search that names its filter by a digest.

    A bitmap of 10M rows is over a megabyte, so each is sent to the owner only once.
    """

    query: Floats
    depth: int
    digest: bytes


class GpuOwner:
    """The server through which all workers share one GPU.

    A release stays on the GPU while any worker is connected to it. The socket must be in a folder
    that only this user can enter, since messages are pickled.
    """

    def __init__(self, backend: Backend, socket: Path) -> None:
        self._backend = backend
        self._listener = Listener(str(socket), backlog=256)
        self._executors: WeakValueDictionary[Path, GpuExecutor] = WeakValueDictionary()
        self._filters: LRUCache[bytes, Bitmap] = LRUCache(
            _FILTER_BYTES, lambda bitmap: bitmap.bits.nbytes + 1000
        )
        self._loading, self._filtering = threading.Lock(), threading.Lock()

    def serve_forever(self) -> None:
        while True:
            connection = self._listener.accept()
            threading.Thread(target=self._serve, args=[connection], daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        executor = None
        with connection, suppress(EOFError, ConnectionError):
            while True:
                call, *arguments = connection.recv()
                try:
                    if executor is None:
                        executor = self._executor_for(*arguments)
                        answer: Any = executor.name, executor.exact
                    elif call == "candidates":
                        answer = self._candidates(executor, *arguments)
                    else:
                        answer = getattr(executor, call)(*arguments)
                except Exception as error:  # Raised again in the worker.
                    answer = DeviceError(str(error))
                connection.send(answer)

    def _executor_for(self, folder: Path) -> GpuExecutor:
        with self._loading:
            executor = self._executors.get(folder) or GpuExecutor(self._backend, folder)
            self._executors[folder] = executor
        return executor

    def _candidates(
        self, executor: GpuExecutor, searches: list[_SearchByDigest], bitmaps: dict[bytes, Bitmap]
    ) -> list[Rows] | set[bytes]:
        """The candidates, or else the digests of the bitmaps to send."""
        digests = {search.digest for search in searches}
        with self._filtering:
            cached = {key: self._filters[key] for key in digests if key in self._filters}
            self._filters.update({key: bitmaps[key] for key in bitmaps.keys() - cached.keys()})
        bitmaps |= cached
        if digests - bitmaps.keys():
            return digests - bitmaps.keys()
        return executor.candidates(
            [SearchRequest(query, depth, bitmaps[digest]) for query, depth, digest in searches]
        )


class RemoteGpuExecutor:
    """A worker's proxy for a `GpuExecutor` in the owner's process. For one thread at a time."""

    def __init__(self, socket: Path, folder: Path) -> None:
        self._connection = Client(str(socket))
        self._digests: WeakKeyDictionary[Bitmap, bytes] = WeakKeyDictionary()
        self.name, self.exact = self._call("open", folder.resolve())

    def candidates(self, searches: Sequence[SearchRequest]) -> list[Rows]:
        named = [
            _SearchByDigest(search.query, search.count, self._digest(search.allowed))
            for search in searches
        ]
        bitmaps: dict[bytes, Bitmap] = {}
        while isinstance(answer := self._call("candidates", named, bitmaps), set):
            pairs = zip(named, searches, strict=True)
            bitmaps |= {
                sent.digest: search.allowed for sent, search in pairs if sent.digest in answer
            }
        return answer

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        return self._call("place_tower", outputs, inputs)

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        return self._call("run", outputs, inputs)

    def _digest(self, bitmap: Bitmap) -> bytes:
        if bitmap not in self._digests:
            self._digests[bitmap] = xxhash.xxh3_128_digest(bitmap.bits.data, seed=bitmap.size)
        return self._digests[bitmap]

    def _call(self, *message: object) -> Any:
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise DeviceError("The process that owns the GPU has ended.") from None
        if isinstance(answer, DeviceError):
            raise answer
        return answer
