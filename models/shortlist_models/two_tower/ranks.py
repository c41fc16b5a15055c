"""The trainers that `torchrun` has started: each holds the whole model, and takes the same steps.

Rank 0 hands out the jobs. Only it reads the user's files, and only it writes.
"""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from shortlist_index.errors import DeviceError, ShortlistError
from shortlist_models.two_tower.launch import TrainingJob
from shortlist_models.two_tower.packing import pack, unpack

_WAIT_FOR_A_JOB = timedelta(days=7)
"""Rank 0 may read or fit for hours. A rank that dies is noticed by its closed connection."""


@dataclass(frozen=True)
class Ranks:
    """By default, a trainer that is alone."""

    own: int = 0
    count: int = 1

    @classmethod
    def join(cls) -> Self:
        own, count = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = None
        if os.environ.get("LOCAL_WORLD_SIZE") == str(count):
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
            store = _store_on_loopback(own)
        distributed.init_process_group(
            "gloo", timeout=_WAIT_FOR_A_JOB, world_size=count, rank=own, store=store
        )
        return cls(own, count)

    def hand_out(self, job: TrainingJob | None) -> None:
        """Send the other ranks a job, with the checkpoint that it goes on from. None ends them."""
        if self.count > 1:
            parts = pack(job) if job else []
            _from_rank_0(np.array([len(parts)], np.int64))
            if not parts:
                return _part()
            _from_rank_0(np.array([*map(len, parts)], np.int64))
            for part in parts:
                _from_rank_0(part)

    def jobs(self) -> Iterator[TrainingJob]:
        """What rank 0 hands out."""
        while count := _from_rank_0(np.empty(1, np.int64)).item():
            sizes = _from_rank_0(np.empty(count, np.int64))
            with TemporaryDirectory() as folder:
                yield unpack(
                    [_from_rank_0(np.empty(size, np.uint8)) for size in sizes], Path(folder)
                )
        _part()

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


def _store_on_loopback(rank: int) -> Any:
    """Where the ranks find one another. Left to itself, PyTorch's listens on every interface."""
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = socket.create_server(address).detach() if is_host else None
    return distributed.TCPStore(  # type: ignore[attr-defined]
        *address, is_master=is_host, timeout=_WAIT_FOR_A_JOB, master_listen_fd=listener
    )


def _from_rank_0(array: NDArray[Any]) -> NDArray[Any]:
    """Rank 0's values, in place."""
    with _losing_a_rank():
        distributed.broadcast(torch.from_numpy(array), src=0)
    return array


def _part() -> None:
    """No rank leaves before all have heard that there are no more jobs."""
    with suppress(RuntimeError):  # The first to pass may close its connections at once.
        distributed.barrier()


@contextmanager
def _losing_a_rank() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShortlistError(
            f"Training lost touch with another rank, whose own output says why. ({error})"
        ) from None
