"""The server in the process that owns the GPU."""

import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from shortlist.gpu.connection import SearchByDigest
from shortlist.gpu.executor import GpuExecutor, GpuReleases
from shortlist_index.arrays import Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import DeviceError
from shortlist_index.search.batched_exact import SearchRequest

_FILTER_BYTES = 512 << 20


class GpuOwner:
    """The server through which all workers share one GPU.

    A release stays on the GPU while any worker is connected to it. The socket must be in a folder
    that only this user can enter, since messages are pickled.
    """

    def __init__(self, releases: GpuReleases, socket: Path) -> None:
        self._releases = releases
        socket.unlink(missing_ok=True)  # An earlier owner's.
        self._listener = Listener(str(socket), backlog=256)
        self._filters: LRUCache[bytes, Bitmap] = LRUCache(
            _FILTER_BYTES, lambda bitmap: bitmap.bits.nbytes + 1000
        )
        self._filtering = threading.Lock()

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
                        executor = self._releases.load(*arguments)
                        answer: Any = executor.name, executor.exact, os.getpid()
                    elif call == "candidates":
                        answer = self._candidates(executor, *arguments)
                    else:
                        answer = getattr(executor, call)(*arguments)
                except Exception as error:  # Raised again in the worker.
                    answer = DeviceError(str(error))
                connection.send(answer)

    def _candidates(
        self, executor: GpuExecutor, searches: list[SearchByDigest], bitmaps: dict[bytes, Bitmap]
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
