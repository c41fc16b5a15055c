"""One release on the GPU, and the one thread that may touch it."""

import logging
import statistics
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from time import perf_counter
from typing import Any, Literal, NamedTuple, Protocol

from shortlist.release import Release
from shortlist_index.arrays import Rows
from shortlist_index.errors import DeviceError, InputError
from shortlist_index.search.accelerated import Accelerator, load_accelerator
from shortlist_index.search.backend import Backend, open_gpu
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_models.onnx.feeds import TOWER_FILE
from shortlist_models.onnx.session import Inputs, Session, open_cuda_session, open_session

_TRIP_SECONDS = 1e-4
"""What a tower gains on the GPU must also pay for the trip between processes."""


class TowerPlace(NamedTuple):
    device: str
    reason: str


class DeviceRelease(Accelerator, Session, Protocol):
    """What a View needs of a release on a device: a `GpuExecutor`, or a connection to one."""

    name: str

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlace:
        """Choose where the tower runs, by timing it on a typical batch."""


Device = Callable[[Path], DeviceRelease]
"""Loads the release in a folder. Raises DeviceError if it does not fit."""


class GpuExecutor:
    """Safe to call from any thread. Searches that wait at the same time share one pass."""

    def __init__(self, backend: Backend, folder: Path) -> None:
        self.name, self._folder = backend.name, folder
        self._thread = ThreadPoolExecutor(1)  # Faiss's GPU indexes are not safe even to search.
        self._waiting: deque[tuple[Sequence[SearchRequest], Future[list[Rows]]]] = deque()
        self._place: TowerPlace | None = None
        release = Release.draft(folder)
        loading = self._thread.submit(
            load_accelerator, folder, release.vectors, release.index, backend
        )
        try:
            self._accelerator = loading.result()
        except MemoryError as error:
            raise DeviceError(f"The GPU ran out of memory for {folder.name}: {error}") from None
        self.exact = self._accelerator.exact

    def candidates(self, asks: Sequence[SearchRequest]) -> list[Rows]:
        answer: Future[list[Rows]] = Future()
        self._waiting.append((asks, answer))
        self._thread.submit(self._search_all)
        return answer.result()

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlace:
        return self._thread.submit(self._place_tower, outputs, inputs).result()

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        return self._thread.submit(self._tower.run, outputs, inputs).result()

    def _search_all(self) -> None:
        batch = [self._waiting.popleft() for _ in range(len(self._waiting))]
        try:
            found = iter(self._accelerator.candidates([it for asks, _ in batch for it in asks]))
        except Exception as error:  # Raised again in each caller.
            for _, answer in batch:
                answer.set_exception(DeviceError(f"The search failed on the GPU: {error}"))
        else:
            for asks, answer in batch:
                answer.set_result([next(found) for _ in asks])

    def _place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlace:
        if self._place is None:  # The first worker's timing holds for all.
            path = self._folder / TOWER_FILE
            try:
                self._tower = open_cuda_session(path)
            except DeviceError as error:
                self._place = TowerPlace("cpu", str(error))
            else:
                on_gpu = _seconds(self._tower, outputs, inputs) + _TRIP_SECONDS
                on_cpu = _seconds(open_session(path), outputs, inputs)
                timing = f"A batch takes {1e3 * on_gpu:.2f} ms there, {1e3 * on_cpu:.2f} on a CPU."
                self._place = TowerPlace(self.name if on_gpu < on_cpu else "cpu", timing)
        return self._place


def _seconds(session: Session, outputs: list[str], inputs: Inputs) -> float:
    times = []
    for _ in range(15):
        started = perf_counter()
        session.run(outputs, inputs)
        times.append(perf_counter() - started)
    return statistics.median(times)


logger = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda"]


def named_device(name: DeviceName) -> Device | None:
    """None is the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"`device` takes auto, cpu or cuda, not {name!r}.")
    if name == "cpu" or (name == "auto" and not find_spec("cupy")):
        return None
    try:
        return partial(GpuExecutor, open_gpu())
    except DeviceError as error:
        if name == "cuda":
            raise
        logger.warning("Serving on the CPU. %s", error)
        return None
