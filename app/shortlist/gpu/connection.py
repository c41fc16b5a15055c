"""A worker's connection to the process that owns the GPU, and the files through which they meet."""

import os
import signal
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import xxhash

from shortlist.gpu.device import TowerPlacement
from shortlist_index.arrays import Floats, Rows
from shortlist_index.catalogue.bitmap import Bitmap
from shortlist_index.errors import DeviceError
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_models.onnx.session import Inputs

_ANSWER_SECONDS = 10.0
"""How long a request waits for a frozen owner. One that runs reports a hung GPU sooner."""


class SearchByDigest(NamedTuple):
    """A search that names its filter by a digest.

    A bitmap of 10M rows is over a megabyte, so each is sent to the owner only once.
    """

    query: Floats
    depth: int
    digest: bytes


class RemoteGpuExecutor:
    """A worker's proxy for a `GpuExecutor` in the owner's process."""

    def __init__(self, socket: Path, failure: Path, folder: Path) -> None:
        """The file `failure` says why there is no owner, when there is none."""
        self._failure = failure
        self._digests: WeakKeyDictionary[Bitmap, bytes] = WeakKeyDictionary()
        self._calling = threading.Lock()
        try:
            self._connection = Client(str(socket))
        except OSError:
            raise self._ended() from None
        self.name, self.exact, self._owner = self._call("open", folder.resolve(), may_load=True)

    def candidates(self, searches: Sequence[SearchRequest]) -> list[Rows]:
        named = [
            SearchByDigest(search.query, search.count, self._digest(search.allowed))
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
        return self._call("place_tower", outputs, inputs, may_load=True)

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        return self._call("run", outputs, inputs)

    def check(self) -> None:
        with self._calling:  # Between calls, there is nothing to read but the end of the stream.
            if self._connection.closed or self._connection.poll():
                raise self._ended()

    def _digest(self, bitmap: Bitmap) -> bytes:
        if bitmap not in self._digests:
            self._digests[bitmap] = xxhash.xxh3_128_digest(bitmap.bits.data, seed=bitmap.size)
        return self._digests[bitmap]

    def _call(self, *message: object, may_load: bool = False) -> Any:
        with self._calling:
            try:
                self._connection.send(message)
                if not self._connection.poll(None if may_load else _ANSWER_SECONDS):
                    os.kill(self._owner, signal.SIGKILL)  # So that the server replaces it.
                    self._connection.close()  # Or a late answer would pass for the next call's.
                    raise DeviceError("The process that owns the GPU does not answer.")
                answer = self._connection.recv()
            except (EOFError, OSError):
                raise self._ended() from None
        if isinstance(answer, DeviceError):
            raise DeviceError(
                str(answer)
            )  # Raising `answer` would tie it and this frame in a cycle.
        return answer

    def _ended(self) -> DeviceError:
        reason = ""
        with suppress(OSError):
            reason = self._failure.read_text()
        return DeviceError(reason or "The process that owns the GPU has ended.")
