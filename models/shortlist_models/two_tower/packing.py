"""A job as plain bytes, for other ranks. Unlike a pickle, reading it runs no code of the sender."""

from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from shortlist_index.arrays import Bytes
from shortlist_models.two_tower.launch import CHECKPOINT_FILE, LAYOUT_FILE, TrainingJob

_FILES = CHECKPOINT_FILE, LAYOUT_FILE


def pack(job: TrainingJob) -> list[Bytes]:
    """The job's arrays, tables and checkpoint, and last the JSON that refers to them by number."""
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
