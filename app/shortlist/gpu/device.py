"""A View's hold on a GPU. Whenever the GPU cannot serve its release, the CPU does."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from shortlist.api.reports import Placement
from shortlist_index.arrays import NO_ROWS, Rows
from shortlist_index.errors import DeviceError, InputError
from shortlist_index.search.accelerated import Accelerator
from shortlist_index.search.batched_exact import SearchRequest
from shortlist_index.search.gpu import may_have_gpu, open_gpu
from shortlist_models.onnx.session import Inputs, Session

logger = logging.getLogger(__name__)

DeviceName = Literal["auto", "cpu", "cuda"]

_RETRY_SECONDS = 1.0


class TowerPlacement(NamedTuple):
    """The device that a user tower runs on, and why that device was chosen."""

    device: str
    reason: str


class LoadedRelease(Accelerator, Session, Protocol):
    """A release on a GPU: a `GpuExecutor`, or a connection to one. Calls raise DeviceError."""

    name: str

    def place_tower(self, outputs: list[str], inputs: Inputs) -> TowerPlacement:
        """Choose where the tower runs, by trying it on a typical batch."""

    def check(self) -> None:
        """Raise if the GPU is known to have failed. It does not wait for the GPU."""


Device = Callable[[Path], LoadedRelease]
"""Loads the release in a folder. Raises DeviceError if the GPU cannot serve it now."""


class Failover:
    """The accelerator and the tower's session of one View, which never fail for the GPU's sake.

    While the release is not on the GPU, it proposes no candidates, so the CPU searches. A thread
    then keeps trying to load the release, and requests never wait for that.
    """

    def __init__(self, device: Device, folder: Path) -> None:
        self._load = partial(device, folder)
        self._loaded: LoadedRelease | None = None
        self._reason = ""
        self._trial: tuple[list[str], Inputs] | None = None
        self._tower = TowerPlacement("cpu", "This release has no ONNX tower.")
        self._failing = threading.Lock()
        self.exact = True
        if not self._try_to_load():
            self._keep_trying()

    def candidates(self, requests: Sequence[SearchRequest]) -> list[Rows]:
        return self._ask(lambda loaded: loaded.candidates(requests)) or [NO_ROWS] * len(requests)

    def place_tower(self, outputs: list[str], inputs: Inputs, on_cpu: Session) -> Session:
        """The session for the tower to use. `inputs` is a typical batch."""
        self._trial, self._on_cpu = (outputs, inputs), on_cpu
        self._tower = TowerPlacement("cpu", "It has not been tried on the GPU.")
        self._tower = self._ask(lambda loaded: loaded.place_tower(outputs, inputs)) or self._tower
        return self

    def run(self, outputs: list[str], inputs: Inputs) -> list[Any]:
        if (loaded := self._loaded) and self._tower.device != "cpu":
            # The request may be to blame. If the GPU is, the next search will show it.
            with suppress(DeviceError):
                return loaded.run(outputs, inputs)
        return self._on_cpu.run(outputs, inputs)

    def placement(self) -> Placement:
        self._ask(lambda loaded: loaded.check())
        if loaded := self._loaded:
            method = "exact" if loaded.exact else "ivf-pq"
            return Placement(self._tower.device, loaded.name, method, self._tower.reason)
        return Placement("cpu", "cpu", fallback_reason=self._reason)

    def _ask(self, call: Callable[[LoadedRelease], Any]) -> Any:
        """The call's result, or None if the GPU cannot give one."""
        if loaded := self._loaded:
            try:
                return call(loaded)
            except DeviceError as error:
                with self._failing:
                    if self._loaded is loaded:
                        self._fall_back(error)
                        self._keep_trying()
        return None

    def _try_to_load(self) -> bool:
        try:
            loaded = self._load()
            if self._trial:
                self._tower = loaded.place_tower(*self._trial)
        except DeviceError as error:
            self._fall_back(error)
            return False
        if self._reason:
            logger.warning("Serving on the GPU again.")
        self.exact, self._loaded = loaded.exact, loaded
        return True

    def _fall_back(self, error: DeviceError) -> None:
        if self._loaded or str(error) != self._reason:
            logger.warning("Serving on the CPU. %s", str(error))
        self._reason, self._loaded = str(error), None

    def _keep_trying(self) -> None:
        try_to_load = weakref.WeakMethod(self._try_to_load)  # A View that is dropped ends it.

        def is_over() -> bool:
            attempt = try_to_load()
            return attempt is None or attempt()

        def retry() -> None:
            time.sleep(_RETRY_SECONDS)
            while not is_over():
                time.sleep(_RETRY_SECONDS)

        threading.Thread(target=retry, daemon=True).start()


def named_device(name: DeviceName) -> Device | None:
    """The device that a `device` option names, in this process. None is the CPU."""
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"`device` takes auto, cpu or cuda, not {name!r}.")
    if name == "cpu" or (name == "auto" and not may_have_gpu()):
        return None
    try:
        gpu = open_gpu()
    except DeviceError as error:
        if name == "cuda":
            raise
        return partial(_unusable, str(error))
    from shortlist.gpu.executor import GpuReleases

    return GpuReleases(gpu).load


def _unusable(reason: str, folder: Path) -> LoadedRelease:
    raise DeviceError(reason)
