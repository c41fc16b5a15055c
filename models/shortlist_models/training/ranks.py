"""The trainers that `torchrun` has started: each holds the whole model, and takes the same steps.

Rank 0 hands out the jobs. Only it reads the user's files, and only it writes.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import torch
from torch import Tensor, distributed

from shortlist_index.errors import DeviceError, ShortlistError
from shortlist_models.training.launch import CHECKPOINT_FILE, LAYOUT_FILE, TrainingJob

_WAIT_FOR_A_JOB = timedelta(days=7)
"""Rank 0 may read or fit for hours. A rank that dies is noticed by its closed connection."""


@dataclass(frozen=True)
class Ranks:
    """By default, a trainer that is alone."""

    own: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> Self:
        distributed.init_process_group("gloo", timeout=_WAIT_FOR_A_JOB)
        return cls(distributed.get_rank(), distributed.get_world_size())

    def hand_out(self, job: TrainingJob | None) -> None:
        """Send the other ranks a job, with the checkpoint that it goes on from. None ends them."""
        if self.count > 1:
            files = {}
            if job and job.sequel:
                names = CHECKPOINT_FILE, LAYOUT_FILE
                files = {name: (job.sequel.folder / name).read_bytes() for name in names}
            _from_rank_0((job, files))

    def jobs(self) -> Iterator[TrainingJob]:
        """What rank 0 hands out."""
        while True:
            job, files = _from_rank_0(None)
            if job is None:
                return
            with TemporaryDirectory() as folder:
                while files:
                    name = next(iter(files))
                    Path(folder, name).write_bytes(files.pop(name))
                yield job._replace(sequel=job.sequel and job.sequel._replace(folder=Path(folder)))

    @contextmanager
    def in_step(self, device: str) -> Iterator["Team"]:
        """A group for one job's steps, which waits only as long as PyTorch usually does."""
        if self.count == 1:
            yield Team()
            return
        if device == "cuda":
            if (gpu := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
                raise DeviceError(
                    f"Rank {self.own} has no GPU of its own: PyTorch finds "
                    f"{torch.cuda.device_count()} on its machine. Lower --nproc-per-node."
                )
            torch.cuda.set_device(gpu)
        with _losing_a_rank():
            group = distributed.new_group(backend="nccl" if device == "cuda" else "gloo")
        yield Team(self.own, self.count, group)
        distributed.destroy_process_group(group)


@dataclass(frozen=True)
class Team:
    """The ranks, as they share one job's steps."""

    own: int = 0
    count: int = 1
    group: Any = None

    def share_of(self, example_count: int) -> slice:
        """Every nth example, so that each rank has short and long histories alike.

        With too few to go round, a rank repeats the last, and must give it no weight.
        """
        return slice(min(self.own, example_count - 1), None, self.count)

    def add_up(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks, in one exchange."""
        if self.count > 1:
            flat = torch.cat([it.flatten() for it in tensors])
            with _losing_a_rank():
                distributed.all_reduce(flat, group=self.group)
            for tensor, sums in zip(
                tensors, flat.split([it.numel() for it in tensors]), strict=True
            ):
                tensor.copy_(sums.view_as(tensor))

    def any(self, vote: bool) -> bool:
        """Ranks on unlike machines may round differently, and must still decide alike."""
        votes = torch.tensor(float(vote))
        self.add_up([votes])
        return bool(votes)


def _from_rank_0(message: object) -> Any:
    box = [message]
    with _losing_a_rank():
        distributed.broadcast_object_list(box, src=0)
    return box[0]


@contextmanager
def _losing_a_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShortlistError(
            f"Training lost touch with another rank, whose own output says why. ({error})"
        ) from None
