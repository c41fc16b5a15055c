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

from shortlist.gpu.executor import GpuExecutor, TowerPlace
from shortlist_index.arrays import Floats, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import DeviceError
from shortlist_index.search.backend import Backend
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_models.onnx.session import Inputs

_FILTER_BYTES = 512 << 20


class _NamedAsk(NamedTuple):
    """A bitmap of 10M rows is over a megabyte, so it travels once, and its digest after that."""

    query: Floats
    depth: int
    digest: bytes


class Owner:
    """A release stays on the GPU while any worker is connected to it.

    The socket must be in a folder that only this user can enter, since messages are pickled.
    """

    def __init__(self, backend: Backend, socket: Path) -> None:
        self._backend = backend
        self._listener = Listener(str(socket), backlog=256)
        self._lanes: WeakValueDictionary[Path, GpuExecutor] = WeakValueDictionary()
        self._filters: LRUCache[bytes, Bitmap] = LRUCache(
            _FILTER_BYTES, lambda it: it.bits.nbytes + 1000
        )
        self._loading, self._filtering = threading.Lock(), threading.Lock()

    def serve_forever(self) -> None:
        while True:
            connection = self._listener.accept()
            threading.Thread(target=self._attend, args=[connection], daemon=True).start()

    def _attend(self, connection: Connection) -> None:
        lane = None
        with connection, suppress(EOFError, ConnectionError):
            while True:
                call, *arguments = connection.recv()
                try:
                    if lane is None:
                        lane = self._lane(*arguments)
                        answer: Any = lane.name, lane.exact
                    elif call == "candidates":
                        answer = self._candidates(lane, *arguments)
                    else:
                        answer = getattr(lane, call)(*arguments)
                except Exception as error:  # Raised again in the worker.
                    answer = DeviceError(str(error))
                connection.send(answer)

    def _lane(self, folder: Path) -> GpuExecutor:
        with self._loading:
            lane = self._lanes[folder] = self._lanes.get(folder) or GpuExecutor(
                self._backend, folder
            )
        return lane

    def _candidates(
        self, lane: GpuExecutor, asks: list[_NamedAsk], bitmaps: dict[bytes, Bitmap]
    ) -> list[Rows] | set[bytes]:
        """The candidates, or else the digests of the bitmaps to send."""
        digests = {ask.digest for ask in asks}
        with self._filtering:
            held = {it: self._filters[it] for it in digests if it in self._filters}
            self._filters.update({it: bitmaps[it] for it in bitmaps.keys() - held.keys()})
        bitmaps |= held
        if digests - bitmaps.keys():
            return digests - bitmaps.keys()
        return lane.candidates(
            [SearchRequest(it.query, it.depth, bitmaps[it.digest]) for it in asks]
        )


class RemoteGpuExecutor:
    """Stands in for a `GpuExecutor` of the owner's. For one thread at a time."""

    def __init__(self, socket: Path, folder: Path) -> None:
        self._connection = Client(str(socket))
        self._digests: WeakKeyDictionary[Bitmap, bytes] = WeakKeyDictionary()
        self.name, self.exact = self._call("open", folder.resolve())

    def candidates(self, asks: Sequence[SearchRequest]) -> list[Rows]:
        named = [_NamedAsk(it.query, it.count, self._digest(it.allowed)) for it in asks]
        bitmaps: dict[bytes, Bitmap] = {}
        while isinstance(answer := self._call("candidates", named, bitmaps), set):
            pairs = zip(named, asks, strict=True)
            bitmaps |= {it.digest: ask.allowed for it, ask in pairs if it.digest in answer}
        return answer

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlace:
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
