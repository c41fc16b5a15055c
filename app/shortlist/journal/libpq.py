"""One PostgreSQL connection: any number of statements in a round trip, and no endless wait.

It drives libpq itself, as psycopg's cursors cannot give up on a server that has gone silent.
"""

import select
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import pq
from psycopg.adapt import Transformer
from psycopg.pq.abc import PGresult

from shortlist.journal.database import Row, Statement

_TYPES = {type(None): 0, bytes: 17, int: 20, str: 25, float: 701}
_MOST_PREPARED = 300


class Pipeline:
    """After any error it must be closed. Raises psycopg.Error, or TimeoutError for silence."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._connection = psycopg.connect(**settings)
        self._wire, self._loader = self._connection.pgconn, Transformer(self._connection)
        self._wire.enter_pipeline_mode()
        self._prepared: dict[str, bytes] = {}

    def exchange(
        self, statements: Sequence[Statement], patience: float, prepare: bool = False
    ) -> list[list[Row]]:
        """Outside a transaction they make up one. `patience` is for each wait, in seconds."""
        is_wanted = []
        for sql, parameters in statements:
            values = [*map(_as_text, parameters)]
            name = self._prepared.get(sql)
            if name is None:
                types = [_TYPES[type(it)] for it in parameters]
                if prepare and len(self._prepared) < _MOST_PREPARED:
                    name = self._prepared[sql] = b"s%d" % len(self._prepared)
                    self._wire.send_prepare(name, _numbered(sql), types)
                    is_wanted.append(False)
                else:
                    self._wire.send_query_params(_numbered(sql), values, types, None, 1)
            if name:
                self._wire.send_query_prepared(name, values, None, 1)
            is_wanted.append(True)
        self._wire.pipeline_sync()
        while self._wire.flush():
            self._wait(select.POLLIN | select.POLLOUT, patience)
        results = self._results(patience)
        return [self._rows(it) for it, wanted in zip(results, is_wanted, strict=True) if wanted]

    def close(self) -> None:
        self._connection.close()

    def _results(self, patience: float) -> list[PGresult]:
        results: list[PGresult] = []
        while True:
            while self._wire.is_busy():
                self._wait(select.POLLIN, patience)
            if (result := self._wire.get_result()) is None:  # It ends each statement.
                if self._wire.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            else:
                results.append(result)

    def _wait(self, events: int, patience: float) -> None:
        poll = select.poll()
        poll.register(self._wire.socket, events)
        if not poll.poll(1000 * patience):
            raise TimeoutError(f"no answer in {patience:g} s")
        self._wire.consume_input()

    def _rows(self, result: PGresult) -> list[Row]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        return self._loader.load_rows(0, result.ntuples, tuple)


def _as_text(value: Any) -> bytes | None:
    if isinstance(value, str):
        # PostgreSQL's text has no NUL. No stored id has one either, but a request's may.
        return value.replace("\0", "\uffff").encode()
    if isinstance(value, bytes):
        return b"\\x" + value.hex().encode()
    return None if value is None else str(value).encode()


@lru_cache(256)
def _numbered(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return "".join([first, *(f"${at}{part}" for at, part in enumerate(rest, 1))]).encode()
