"""Runs the trainer in a process of its own.

The PyTorch and Faiss wheels each bring an OpenMP runtime, and the two can crash one process.
`multiprocessing` would not keep them apart: its child imports the caller's main module again.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import IO, NamedTuple

from shortlist_index.arrays import Floats, Mask
from shortlist_index.errors import InputError, ShortlistError
from shortlist_models.data.dataset import Dataset
from shortlist_models.training.options import TrainOptions

TOWER_FILE = "user_tower.onnx"
CHECKPOINT_FILE = "checkpoint.npz"
TRAIN_EXTRA = ("torch", "onnx", "onnxscript")

Progress = Callable[[int, int, float], None]
"""Takes the steps done, the steps in all, and the latest loss."""


class Step(NamedTuple):
    done: int
    total: int
    loss: float


class Sequel(NamedTuple):
    """Go on from where an earlier run stopped."""

    folder: Path
    """That run's files."""
    new: Mask
    """The events that it has not learned from."""
    in_time_order: bool
    """One pass over them as they happened. Otherwise they are shuffled in among older ones."""


class Job(NamedTuple):
    dataset: Dataset
    options: TrainOptions
    held: Mask | None = None
    """Events that are not learned from, and that tell when to stop."""
    sequel: Sequel | None = None


def train_towers(job: Job, folder: Path, progress: Progress) -> Floats:
    """Write the towers and a checkpoint into `folder`, and return the unit item vectors."""
    if missing := [name for name in TRAIN_EXTRA if find_spec(name) is None]:
        raise InputError(
            f"Training needs packages that are not installed: {', '.join(missing)}. "
            "Install Shortlist with its `train` extra: pip install 'shortlist[train]'"
        )
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "shortlist_models.training.worker"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={"ORT_DISABLE_TELEMETRY": "1"} | os.environ,  # PyTorch's exporter may import it.
        start_new_session=True,  # Ctrl-C is the caller's to handle.
    ) as worker:
        assert worker.stdin and worker.stdout
        try:
            send((job, folder), worker.stdin)
            return _await_vectors(worker.stdout, progress)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise ShortlistError(_describe_exit(worker.wait())) from None
        finally:
            worker.kill()
            with suppress(BrokenPipeError):
                worker.stdin.close()


def send(message: object, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe, protocol=5)  # This protocol writes arrays without copying them.
    pipe.flush()


def _await_vectors(pipe: IO[bytes], progress: Progress) -> Floats:
    while isinstance(message := pickle.load(pipe), Step):
        progress(*message)
    if isinstance(message, ShortlistError):
        raise message
    vectors: Floats = message
    return vectors


def _describe_exit(status: int) -> str:
    if status < 0:
        return (
            f"Training was ended by signal {-status}. If memory ran out, "
            "train on fewer events or on a larger machine."
        )
    return f"Training failed with exit status {status}. Its error is printed above."
