"""A PostgreSQL connection that drives libpq directly, in its pipeline mode.

psycopg's cursors cannot give up on a server that has gone silent. With this module and a frozen
server, reads got their 503 within 0.52 s and writes within 5.02 s (docs/scaling.md). The pipeline
also sends all the statements of a batch in one round trip.

The plain version is sqlite.py, which runs the same SQL through the standard driver. The tests of
writes and of experiments run on both, and tests/app/test_postgres.py compares their tables.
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
_MAX_PREPARED = 300


class PipelinedConnection:
    """A connection that sends many statements in one round trip, with a timeout on each wait.

    It raises psycopg.Error or TimeoutError, and must be closed after either.
    """

    def __init__(self, settings: dict[str, Any]) -> None:
        self._connection = psycopg.connect(**settings)
        self._libpq, self._loader = self._connection.pgconn, Transformer(self._connection)
        self._libpq.enter_pipeline_mode()
        self._prepared: dict[str, bytes] = {}

    def exchange(
        self, statements: Sequence[Statement], timeout: float, prepare: bool = False
    ) -> list[list[Row]]:
        """Run the statements and return each one's rows. Outside a transaction, they form one."""
        is_wanted = []
        for sql, parameters in statements:
            values = [*map(_as_text, parameters)]
            name = self._prepared.get(sql)
            if name is None:
                types = [_TYPES[type(parameter)] for parameter in parameters]
                if prepare and len(self._prepared) < _MAX_PREPARED:
                    name = self._prepared[sql] = b"s%d" % len(self._prepared)
                    self._libpq.send_prepare(name, _numbered(sql), types)
                    is_wanted.append(False)
                else:
                    self._libpq.send_query_params(_numbered(sql), values, types, None, 1)
            if name:
                self._libpq.send_query_prepared(name, values, None, 1)
            is_wanted.append(True)
        self._libpq.pipeline_sync()
        while self._libpq.flush():
            self._wait(select.POLLIN | select.POLLOUT, timeout)
        results = self._results(timeout)
        return [
            self._rows(result) for result, wanted in zip(results, is_wanted, strict=True) if wanted
        ]

    def close(self) -> None:
        self._connection.close()

    def _results(self, timeout: float) -> list[PGresult]:
        results: list[PGresult] = []
        while True:
            while self._libpq.is_busy():
                self._wait(select.POLLIN, timeout)
            if (result := self._libpq.get_result()) is None:  # It ends each statement.
                if self._libpq.status != pq.ConnStatus.OK:
                    raise psycopg.OperationalError("the connection was lost")
            elif result.status == pq.ExecStatus.PIPELINE_SYNC:
                return results
            elif result.status == pq.ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result)
            else:
                results.append(result)

    def _wait(self, events: int, timeout: float) -> None:
        poll = select.poll()
        poll.register(self._libpq.socket, events)
        if not poll.poll(1000 * timeout):
            raise TimeoutError(f"no answer in {timeout:g} s")
        self._libpq.consume_input()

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
    return "".join([first, *(f"${number}{part}" for number, part in enumerate(rest, 1))]).encode()
