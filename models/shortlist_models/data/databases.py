"""The rows of a query, streamed from a database into a DuckDB table as Arrow, through ADBC."""

import re
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import uuid4

import pyarrow as pa
from duckdb import DuckDBPyConnection

from shortlist_index.errors import InputError
from shortlist_models.data.sources import Source
from shortlist_models.data.sql import identifier

_DRIVERS = {"postgres": "postgresql"}
_LOGIN = re.compile(r"[^:]+://(([^@/%]|%[0-9a-fA-F]{2})*@)?[^@?]*(\?[^=@]*=.*)?")


def load_query(db: DuckDBPyConnection, source: Source) -> str:
    """Returns the table's name. A query that fails midway raises, so that no part of it is used."""
    table = f"query_{uuid4().hex}"
    scheme = str(source.scheme).partition("+")[0]  # As in SQLAlchemy's postgresql+psycopg://.
    driver = _DRIVERS.get(scheme, scheme)
    url = _sqlite_url(source) if driver == "sqlite" else _server_url(source, scheme)
    try:
        adbc = import_module(f"adbc_driver_{driver}.dbapi")
    except ImportError:
        raise InputError(
            f"Reading {source.name} needs its ADBC driver: pip install adbc-driver-{driver}"
        ) from None
    with source.reaching(), adbc.connect(url) as connection, connection.cursor() as cursor:
        cursor.execute(_as_exported(cursor, str(source.sql), driver))
        db.from_arrow(cursor.fetch_record_batch()).create(table)
    return table


def _server_url(source: Source, scheme: str) -> str:
    if not _LOGIN.fullmatch(source.place):  # A driver would take part of the password for a host.
        raise InputError(
            f"The URL must look like {scheme}://user:password@host/database. "
            "Percent-encode any @, / or % in the password, or give it in the environment."
        )
    return f"{scheme}://{source.place.partition('://')[2]}"


def _sqlite_url(source: Source) -> str:
    """sqlite:///shop.db is a relative path to SQLAlchemy, and an absolute one to others."""
    given = source.place.partition("://")[2]
    for path in map(Path, (given.removeprefix("/"), given)):
        if path.is_file():
            return f"{path.resolve().as_uri()}?mode=ro"
    raise InputError(f"There is no file at {source.name}. Check the path.")


def _as_exported(cursor: Any, sql: str, driver: str) -> str:
    """The query, asking for text wherever the driver's own type would misread a column."""
    query = f"({sql.strip().rstrip(';')}\n) AS query"
    cursor.execute(f"SELECT * FROM {query} LIMIT 0")
    schema: pa.Schema = cursor.fetch_arrow_table().schema
    if twice := [name for name in schema.names if schema.names.count(name) > 1]:
        raise InputError(f"The query has two columns named {twice[0]!r}. Rename one with AS.")
    as_text = [driver == "sqlite" or _is_undecoded(field) for field in schema]
    if not any(as_text):
        return sql
    # SQLite's driver would settle each column's type on the first rows, and NULL is no text to it.
    columns = [
        f"coalesce(CAST({name} AS TEXT), '') AS {name}" if is_cast else name
        for name, is_cast in zip(map(identifier, schema.names), as_text, strict=True)
    ]
    return f"SELECT {', '.join(columns)} FROM {query}"


def _is_undecoded(field: pa.Field) -> bool:
    """PostgreSQL's driver gives money in cents, and types that it does not know as raw bytes."""
    is_raw = pa.types.is_binary(getattr(field.type, "storage_type", field.type))
    name = (field.metadata or {}).get(b"POSTGRESQL:type")
    return name is not None and (is_raw or name == b"money")
