"""The launcher, which runs the trainer in a process of its own.

The PyTorch and Faiss wheels each bring an OpenMP runtime, and the two can crash one process.
`multiprocessing` would not keep them apart: its child imports the caller's main module again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple, Self

from shortlist_index.arrays import Floats, Mask
from shortlist_index.errors import InputError, ShortlistError
from shortlist_models.data.dataset import Dataset
from shortlist_models.two_tower.options import TrainOptions

CHECKPOINT_FILE = "checkpoint.npz"
LAYOUT_FILE = "checkpoint.json"
TRAIN_EXTRA = ("torch", "onnx", "onnxscript")
RANKS_FLAG = "--ranks"
_COMMAND = (sys.executable, "-P", "-m", "shortlist_models.two_tower.worker")
_ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",  # PyTorch's exporter may import ONNX Runtime.
    # Or glibc would return each step's tensors to the kernel, and ask for them again in the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}

Progress = Callable[[int, int, float], None]
"""Takes the steps done, the steps in all, and the latest loss."""


class WarmStart(NamedTuple):
    """An earlier run to continue from."""

    folder: Path
    """That run's files."""
    new: Mask
    """The events that it has not learned from."""
    in_time_order: bool
    """One pass over them as they happened. Otherwise they are shuffled in among older ones."""


class TrainingJob(NamedTuple):
    """The inputs of one training run."""

    dataset: Dataset
    options: TrainOptions
    held: Mask | None = None
    """The validation events, which training leaves out and uses for early stopping."""
    warm_start: WarmStart | None = None


def train_towers(job: TrainingJob, folder: Path, progress: Progress) -> Floats:
    """Write the towers and a checkpoint into `folder`, and return the unit item vectors."""
    with in_background(job, folder) as finish:
        return finish(progress)


@contextmanager
def in_background(job: TrainingJob, folder: Path) -> Iterator[Callable[[Progress], Floats]]:
    """Start `train_towers`, and yield the function that waits for it. Leaving sooner ends it."""
    with one_trainer() as trainer, trainer.running(job, folder.absolute()) as finish:
        yield finish


@contextmanager
def one_trainer() -> Iterator["_Trainer"]:
    """Start one process for every job within. It loads PyTorch while the caller reads its files."""
    _check_installed()
    if shared := _SHARED.get():
        yield shared
    else:
        with _Trainer().shared() as trainer:
            trainer.start()
            yield trainer


@contextmanager
def every_rank() -> Iterator[None]:
    """Under `torchrun`, train on all its ranks. Only rank 0 goes on into the block.

    Any other turns into a trainer, which takes the jobs of rank 0 and exits when that is done.
    """
    if "TORCHELASTIC_RUN_ID" not in os.environ or int(os.environ["WORLD_SIZE"]) == 1:
        yield
        return
    if own_rank():
        os.execv(sys.executable, [*_COMMAND, RANKS_FLAG])
    with _Trainer().shared() as trainer:
        trainer.start(RANKS_FLAG)  # At once: the others must hear from it even if no job comes.
        try:
            yield
        finally:
            trainer.dismiss()


def own_rank() -> int:
    return int(os.environ["RANK"])


class _Trainer:
    """The trainer process. If a job ends it, the next starts another."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def shared(self) -> Iterator[Self]:
        token = _SHARED.set(self)
        try:
            yield self
        finally:
            _SHARED.reset(token)
            self._kill()

    def start(self, *flags: str) -> "subprocess.Popen[bytes]":
        self._process = subprocess.Popen(
            [*_COMMAND, *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=_ENVIRONMENT | os.environ,
            start_new_session=True,  # Ctrl-C is the caller's to handle.
        )
        return self._process

    @contextmanager
    def running(self, job: TrainingJob, folder: Path) -> Iterator[Callable[[Progress], Floats]]:
        process = self._process or self.start()
        assert process.stdin

        def finish(progress: Progress) -> Floats:
            assert process.stdout
            try:
                while isinstance(reply := pickle.load(process.stdout), tuple):
                    progress(*reply)
            except (EOFError, pickle.UnpicklingError):
                raise ShortlistError(_describe_exit(process.wait())) from None
            unless_answered.pop_all()
            if isinstance(reply, ShortlistError):
                raise reply
            return reply

        with ExitStack() as unless_answered:
            unless_answered.callback(self._kill)
            with suppress(BrokenPipeError):  # `finish` tells how the process ended.
                send((job, folder), process.stdin)
            yield finish

    def dismiss(self) -> None:
        """Let it tell the other ranks that no more jobs will come."""
        if self._process and self._process.stdin:
            with suppress(BrokenPipeError):
                send(None, self._process.stdin)
            self._process.wait()

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
                process.wait()


_SHARED: ContextVar[_Trainer | None] = ContextVar("trainer", default=None)


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # This protocol writes arrays without copying them.
    pipe.flush()


def _check_installed() -> None:
    if missing := [name for name in TRAIN_EXTRA if find_spec(name) is None]:
        raise InputError(
            f"Training needs packages that are not installed: {', '.join(missing)}. "
            "Install Shortlist with its `train` extra: pip install '.[train]'"
        )


def _describe_exit(status: int) -> str:
    if status < 0:
        return (
            f"Training was ended by signal {-status}. If memory ran out, "
            "train on fewer events or on a larger machine."
        )
    return f"Training failed with exit status {status}. Its error is printed above."
