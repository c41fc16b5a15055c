"""One source, in any format, as SQL for rows with named columns."""

import gzip
import re
import shutil
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO
from uuid import uuid4

from duckdb import DuckDBPyConnection

from shortlist_index.errors import InputError
from shortlist_models.data.databases import load_query
from shortlist_models.data.delimited_file import DelimitedFile, open_delimited
from shortlist_models.data.encoding import BLOCK_BYTES, as_utf8
from shortlist_models.data.names import Role
from shortlist_models.data.options import ReadOptions
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import exactly, identifier
from shortlist_models.data.typed_file import TypedFile, groups_named
from shortlist_models.data.workbooks import open_workbook

File = TypedFile | DelimitedFile


def open_file(
    db: DuckDBPyConnection,
    source: Source,
    roles: Sequence[Role],
    options: ReadOptions,
    scratch: Path,
) -> File:
    """Tell the format from the content. The header is the row that names the `roles`."""
    name, wanted = source.name, [role.given for role in roles if role.given]
    if source.sql:
        return TypedFile.of(db, name, load_query(db, source), wanted)
    try:
        path = _local(source, scratch)
        if _start(path).startswith(b"\x1f\x8b"):
            path = _copy(gzip.open(path), scratch)  # noqa: SIM115
        if _start(path).startswith(b"PAR1"):
            rows = f"read_parquet({exactly(path)}, hive_partitioning=false)"
            return TypedFile.of(db, name, rows, wanted)
        if _start(path).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
            return open_workbook(source, path, roles, options, scratch)
        path = as_utf8(path, name, scratch)
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {name}: {cause}. Check the path and the file.") from error
    if re.match(rb"\s*(\[\s*)?\{", _start(path)):
        return TypedFile.of_json(db, name, path, wanted)
    file = open_delimited(name, path, roles, options)
    if groups_named(wanted, file.header):  # Its cells hold JSON, as a database's export may.
        cells = [f"{file.cell(title)} AS {identifier(title)}" for title in file.header if title]
        return TypedFile.of(db, name, f"(SELECT {', '.join(cells)} FROM {file.scan})", wanted)
    return file


def _local(source: Source, scratch: Path) -> Path:
    """A file that can be read several times, which a pipe or an object in a store is not."""
    if source.scheme:
        with source.reaching():
            return _copy(source.open(), scratch)
    path = Path(source.place)
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name its files, as in '{path / '*.csv'}'.")
    return path if path.is_file() else _copy(source.open(), scratch)


def _copy(source: AbstractContextManager[IO[bytes] | gzip.GzipFile], scratch: Path) -> Path:
    copy = scratch / uuid4().hex
    with source as file, copy.open("wb") as out:
        shutil.copyfileobj(file, out, BLOCK_BYTES)
    return copy


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(BLOCK_BYTES)
