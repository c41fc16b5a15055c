"""Data-parallel training under `torchrun`: each rank holds the model and takes the same steps.

Rank 0 sends out the jobs. Only it reads the user's files, and only it writes.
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

import msgspec
import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor, distributed

from shortlist_index.arrays import Bytes
from shortlist_index.errors import DeviceError, ShortlistError
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, LAYOUT_FILE, TrainingJob

_FILES = CHECKPOINT_FILE, LAYOUT_FILE
_WAIT_FOR_A_JOB = timedelta(days=7)
"""Rank 0 may read or fit for hours. A rank that dies is noticed by its closed connection."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the trainers. The default is a trainer that runs alone."""

    rank: int = 0
    world_size: int = 1

    @classmethod
    def join(cls) -> Self:
        rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = None
        if os.environ.get("LOCAL_WORLD_SIZE") == str(world_size):
            loopback = socket.if_indextoname(1)
            os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
            store = _store_on_loopback(rank)
        distributed.init_process_group(
            "gloo", timeout=_WAIT_FOR_A_JOB, world_size=world_size, rank=rank, store=store
        )
        return cls(rank, world_size)

    def broadcast(self, job: TrainingJob | None) -> None:
        """Send the other ranks a job, with the checkpoint of any warm start. None ends them."""
        if self.world_size > 1:
            parts = pack(job) if job else []
            _broadcast(np.array([len(parts)], np.int64))
            if not parts:
                return _final_barrier()
            _broadcast(np.array([*map(len, parts)], np.int64))
            for part in parts:
                _broadcast(part)

    def jobs(self) -> Iterator[TrainingJob]:
        """The jobs that rank 0 sends."""
        while count := _broadcast(np.empty(1, np.int64)).item():
            sizes = _broadcast(np.empty(count, np.int64))
            with TemporaryDirectory() as folder:
                yield unpack([_broadcast(np.empty(size, np.uint8)) for size in sizes], Path(folder))
        _final_barrier()

    @contextmanager
    def process_group(self, device: str) -> Iterator["RankGroup"]:
        """A group for one job's steps, which waits only as long as PyTorch usually does."""
        if self.world_size == 1:
            yield RankGroup()
            return
        if device == "cuda":
            if (gpu := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
                raise DeviceError(
                    f"Rank {self.rank} has no GPU of its own: PyTorch finds "
                    f"{torch.cuda.device_count()} on its machine. Lower --nproc-per-node."
                )
            torch.cuda.set_device(gpu)
        with _lost_rank_as_error():
            handle = distributed.new_group(backend="nccl" if device == "cuda" else "gloo")
        yield RankGroup(self.rank, self.world_size, handle)
        distributed.destroy_process_group(handle)


@dataclass(frozen=True)
class RankGroup:
    """The process group that shares the steps of one job."""

    rank: int = 0
    world_size: int = 1
    handle: Any = None

    def shard(self, example_count: int) -> slice:
        """Consecutive examples, since the attention tower encodes neighbours in one pass.

        With too few to go round, a rank repeats the last, and must give it no weight.
        """
        parts = min(self.world_size, example_count)
        part = min(self.rank, parts - 1)
        return slice(part * example_count // parts, (part + 1) * example_count // parts)

    def all_reduce(self, tensors: list[Tensor]) -> None:
        """Replace each tensor with its sum over the ranks, in one exchange."""
        if self.world_size > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            with _lost_rank_as_error():
                distributed.all_reduce(flat, group=self.handle)
            for tensor, sums in zip(
                tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True
            ):
                tensor.copy_(sums.view_as(tensor))

    def any(self, vote: bool) -> bool:
        """Ranks on unlike machines may round differently, and must still decide alike."""
        votes = torch.tensor(float(vote))
        self.all_reduce([votes])
        return bool(votes)


SINGLE_RANK = RankGroup()


def pack(job: TrainingJob) -> list[Bytes]:
    """The job's arrays, tables and checkpoint, and last the JSON that refers to them by number.

    Unlike a pickle, these bytes hold no code.
    """
    parts: list[Bytes] = []

    def added(content: Any) -> int:
        parts.append(np.require(np.frombuffer(content, np.uint8), requirements="W"))
        return len(parts) - 1

    def reference(value: Any) -> Any:
        if isinstance(value, Path):
            return [added(np.fromfile(value / name, np.uint8)) for name in _FILES]
        if isinstance(value, pa.Table):
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, value.schema) as writer:
                writer.write_table(value)
            return added(stream.getvalue())
        return added(np.ascontiguousarray(value)), value.dtype.str, value.shape

    added(msgspec.json.encode(job, enc_hook=reference))
    return parts


def unpack(parts: list[Bytes], folder: Path) -> TrainingJob:
    """Any checkpoint is written into `folder`."""

    def value_of(kind: type, reference: Any) -> Any:
        if kind is Path:
            for name, number in zip(_FILES, reference, strict=True):
                parts[number].tofile(folder / name)
            return folder
        if kind is pa.Table:
            table = pa.ipc.open_stream(pa.py_buffer(parts[reference])).read_all()
            table.validate(full=True)
            return table
        number, dtype, shape = reference
        return parts[number].view(dtype).reshape(shape)

    return msgspec.json.decode(parts[-1].data, type=TrainingJob, dec_hook=value_of)


def _store_on_loopback(rank: int) -> Any:
    """Where the ranks find one another. Left to itself, PyTorch's listens on every interface."""
    address = "127.0.0.1", int(os.environ["MASTER_PORT"])
    is_host = rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    listener = socket.create_server(address).detach() if is_host else None
    return distributed.TCPStore(  # type: ignore[attr-defined]
        *address, is_master=is_host, timeout=_WAIT_FOR_A_JOB, master_listen_fd=listener
    )


def _broadcast(array: NDArray[Any]) -> NDArray[Any]:
    """Rank 0's values, in place."""
    with _lost_rank_as_error():
        distributed.broadcast(torch.from_numpy(array), src=0)
    return array


def _final_barrier() -> None:
    """No rank leaves before all have heard that there are no more jobs."""
    with suppress(RuntimeError):  # The first to pass may close its connections at once.
        distributed.barrier()


@contextmanager
def _lost_rank_as_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise ShortlistError(
            f"Training lost touch with another rank, whose own output says why. ({error})"
        ) from None
