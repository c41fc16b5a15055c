"""Batch export: every user's answer, or an audience, streamed to a Parquet or CSV file."""

import os
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from shortlist.api.audience import Audience
from shortlist.api.schema import Request
from shortlist.engine.engine import Engine
from shortlist.journal.journal import Journal
from shortlist.retrieval.pipeline import Pipeline
from shortlist.retrieval.ranked import Origins, names_in
from shortlist.state.view import View
from shortlist_index.errors import InputError

_USERS_AT_ONCE = 32
_ROWS_AT_ONCE = 200_000
_USERS_PER_TABLE = 10_000


def export_all(
    engine: Engine, request: Request, path: Path, progress: Callable[[int, int], None]
) -> int:
    """Write each user's answer to `request`, with a row for each item. Returns the row count."""
    check_output(path)
    resolved = engine.view.config.resolve(request)
    request = msgspec.structs.replace(request, k=resolved.k, fields=resolved.fields)
    tables = _tables(engine.pipeline, Journal(engine.home), request, progress)
    if (first := next(tables, None)) is None:
        raise InputError("This release has no users. Build it with an event log or --users.")
    return _write(chain([first], tables), path)


def export_audience(audience: Audience, path: Path) -> None:
    columns = {
        "user": pa.array([user.id for user in audience.users], pa.string()),
        "score": pa.array([user.score for user in audience.users], pa.float64()),
    }
    _write(iter([pa.table(columns)]), path)


def check_output(path: Path) -> None:
    if path.suffix.lower() not in (".csv", ".parquet"):
        raise InputError(f"--output {path} must end in .parquet or .csv.")
    if not path.parent.is_dir():
        raise InputError(f"--output {path}: there is no folder {path.parent}. Create it first.")


def _write(tables: Iterator[pa.Table], path: Path) -> int:
    """The file appears whole or not at all. Returns the row count."""
    is_csv, draft = path.suffix.lower() == ".csv", path.with_name(f".{path.name}.{os.getpid()}")
    tables = map(_for_spreadsheets, tables) if is_csv else tables
    first = next(tables)
    rows = len(first)
    try:
        with draft.open("wb") as file:
            if is_csv:
                file.write("\N{BYTE ORDER MARK}".encode())  # Or Excel guesses another encoding.
            writer_type = pyarrow.csv.CSVWriter if is_csv else pyarrow.parquet.ParquetWriter
            with writer_type(file, first.schema) as writer:
                writer.write_table(first)
                for table in tables:
                    if table.schema != first.schema:
                        raise InputError("A write changed the type of a field. Run this again.")
                    writer.write_table(table)
                    rows += len(table)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return rows


def _users(view: View, journal: Journal) -> Iterator[list[str]]:
    """Lists of user ids: the release's, and then the journal's. Erased users are left out."""
    released = view.users.ids
    for start in range(0, len(released), _USERS_PER_TABLE):
        some = released.ids(range(start, min(start + _USERS_PER_TABLE, len(released))))
        yield journal.not_erased(some, view.absorbed)
    active = journal.active_users(view.absorbed)
    yield [
        user for user, row in zip(active, released.rows(active).tolist(), strict=True) if row < 0
    ]


def _tables(
    pipeline: Pipeline, journal: Journal, request: Request, progress: Callable[[int, int], None]
) -> Iterator[pa.Table]:
    view, decode = pipeline.view, pipeline.decoder.decode
    step, done = max(min(_USERS_PER_TABLE, _ROWS_AT_ONCE // (request.k or 1)), 1), 0
    groups = (
        user_ids[start : start + step]
        for user_ids in _users(view, journal)
        for start in range(0, len(user_ids), step)
    )
    for users in groups:
        answers = []
        for start in range(0, len(users), _USERS_AT_ONCE):
            batch = users[start : start + _USERS_AT_ONCE]
            view.catch_up(journal, batch)
            queries = [decode(msgspec.structs.replace(request, user=user)) for user in batch]
            answers += [retrieval.ranked for retrieval in pipeline.retrieve(queries)]
            done += len(batch)
            progress(done, max(done, len(view.users.ids)))
        counts = [len(answer.rows) for answer in answers]
        rows = np.concatenate([answer.rows for answer in answers])
        user_of_row = np.repeat(np.arange(len(users)), counts)
        columns = {
            "user": pa.array(users).take(user_of_row),
            "rank": np.concatenate([np.arange(1, count + 1, dtype=np.int32) for count in counts]),
            "item": view.items.attributes.take("id", rows),
            "score": np.concatenate([answer.scores for answer in answers]),
            "sources": _source_names(
                np.concatenate([answer.origins for answer in answers]), pipeline
            ),
            "flags": pa.array(["|".join(answer.flags) for answer in answers]).take(user_of_row),
        }
        for name in dict.fromkeys(request.fields or []):
            title = f"item_{name}" if name in columns else name
            columns[title] = view.items.attributes.take(name, rows)
        yield pa.table(columns)


def _source_names(origins: Origins, pipeline: Pipeline) -> pa.Array:
    distinct, codes = np.unique(origins, return_inverse=True)
    texts = ["|".join(names_in(bits, pipeline.encoder.origin_names)) for bits in distinct.tolist()]
    return pa.array(texts, pa.string()).take(codes)


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""

    def escaped(column: pa.Array) -> pa.Array:
        if pa.types.is_fixed_size_list(column.type):
            column = pc.binary_join_element_wise("[", _joined(column, ","), "]", "")
        elif pa.types.is_list(column.type):
            column = _joined(column, "|")
        if column.type not in (pa.string(), pa.large_string()):
            return column
        return pc.replace_substring_regex(column, r"^(\s*[=+\-@]|[\t\r\n'])", r"'\1")

    names = escaped(pa.array(table.column_names)).to_pylist()
    return pa.table([escaped(column) for column in table.columns], names=names)


def _joined(lists: pa.Array, separator: str) -> pa.Array:
    return pc.binary_join(lists.cast(pa.list_(pa.string())), separator)
