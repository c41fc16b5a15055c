"""The file formats of a release. Arrays and tables are mapped, so workers share their pages."""

from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Record = TypeVar("Record")


def load_array(path: Path) -> NDArray[Any]:
    try:
        mapped = np.load(path, mmap_mode="r")
    except SystemError:  # Before 3.11.8, Python fails to parse the header if another thread parses.
        mapped = np.load(path, mmap_mode="r")
    return np.asarray(mapped)  # A plain view, since slicing np.memmap itself runs Python code.


def save_arrays(stem: Path, record: object) -> None:
    """Write each field of a dataclass or named tuple of arrays as STEM.FIELD.npy."""
    for field in type(record).__annotations__:
        np.save(f"{stem}.{field}.npy", getattr(record, field))


def load_arrays(stem: Path, kind: type[Record]) -> Record:
    return kind(*(load_array(Path(f"{stem}.{field}.npy")) for field in kind.__annotations__))


def save_table(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as writer:
        writer.write_table(table.combine_chunks())


def load_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def save_json(path: Path, value: object) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def load_json(path: Path, kind: type[Record]) -> Record:
    return msgspec.json.decode(path.read_bytes(), type=kind)
