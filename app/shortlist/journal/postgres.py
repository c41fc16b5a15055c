"""The journal on PostgreSQL, which several machines share."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from shortlist.journal.database import JournalError, Row, Statement
from shortlist.journal.libpq import PipelinedConnection
from shortlist_index.errors import InputError

_CONNECT_SECONDS = 3
_RETRY_SECONDS = 0.2
_VACUUM_SECONDS = 86_400

_SESSION = (
    "SET default_transaction_isolation = 'repeatable read'",  # One snapshot for a round trip.
    # Plans are kept, and one made while a table was still empty must not go on scanning it.
    "SET plan_cache_mode = force_generic_plan",
    "SET enable_seqscan = off",
    "SET jit = off",
    "SET lock_timeout = '60s'",
    """SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'""",
)
_BEGIN_WRITING = (
    "BEGIN ISOLATION LEVEL READ COMMITTED",  # So that it sees the writer that it waited for.
    "SET LOCAL idle_in_transaction_session_timeout = '10s'",  # A dead machine lets go.
    # It is released once the commit is visible, so positions become visible in order.
    "SELECT 1 FROM pg_advisory_xact_lock(hashtext('shortlist ' || current_schema()))",
)


class Postgres:
    """The Database on PostgreSQL. It reconnects by itself after a failure."""

    is_remote = True
    # Without this, the planner scans the whole table whenever a few users hold most events.
    tuning: tuple[str, ...] = ("ALTER TABLE events ALTER user_id SET (n_distinct = -0.1)",)

    def __init__(self, url: str, timeout: float) -> None:
        """A call fails once the server has been silent for `timeout` seconds."""
        self.column_types = {"position_key": "BIGINT PRIMARY KEY", "bytes": "BYTEA"}
        self._settings, self._timeout = _settings(url), timeout
        self._pipeline: PipelinedConnection | None = None
        self._attempt: Future[PipelinedConnection] | None = None
        self._in_transaction = False
        self._start_connecting(wait=3 * _CONNECT_SECONDS)

    def is_set_up(self) -> bool:
        query = "SELECT 1 FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'head'"
        return bool(self.run(query))

    def run(self, sql: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self._exchange([(sql, parameters)], self._timeout)[0]

    def read(self, statements: Sequence[Statement]) -> list[list[Row]]:
        return self._exchange(statements, self._timeout, prepare=True)

    @contextmanager
    def reading(self, begin: Sequence[str] = ("BEGIN",)) -> Iterator[None]:
        self._exchange([(sql, ()) for sql in begin], self._timeout)
        self._in_transaction = True
        try:
            yield
            self.run("COMMIT")
        except BaseException:
            if self._pipeline:
                self.run("ROLLBACK")
            raise
        finally:
            self._in_transaction = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        with self.reading(_BEGIN_WRITING):
            yield

    def scrub(self, thoroughly: bool) -> None:
        """Not VACUUM FULL, which would stop every replica's reads while it ran."""
        if thoroughly:
            self._exchange([("VACUUM events, people, exposures, touchpoints", ())], _VACUUM_SECONDS)

    def close(self) -> None:
        if self._pipeline:
            self._pipeline.close()
        self._pipeline = self._attempt = None

    def _exchange(
        self, statements: Sequence[Statement], timeout: float, prepare: bool = False
    ) -> list[list[Row]]:
        # Nothing is written outside a transaction, so a call on a dead connection can be repeated.
        may_repeat = self._pipeline is not None and not self._in_transaction
        pipeline = self._pipeline or self._reconnected()
        try:
            return pipeline.exchange(statements, timeout, prepare)
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError):
                self._start_connecting(
                    wait=0
                )  # The calls that queued behind this one have waited enough.
            elif not isinstance(error, psycopg.Error):
                raise
            elif may_repeat:
                return self._exchange(statements, timeout, prepare)
            raise _failed(error) from None

    def _reconnected(self) -> PipelinedConnection:
        if self._in_transaction:
            raise _failed(ConnectionError("the connection was lost"))
        attempt = self._attempt
        has_failed = attempt and attempt.done() and attempt.exception()
        if not attempt or (has_failed and monotonic() > self._attempted + _RETRY_SECONDS):
            attempt = self._start_connecting(wait=self._timeout)
        try:
            self._pipeline = attempt.result(max(0, self._wait_until - monotonic()))
        except (psycopg.Error, TimeoutError) as error:
            raise _failed(error) from None
        return self._pipeline

    def _start_connecting(self, wait: float) -> Future[PipelinedConnection]:
        """Connect on a thread, since a name look-up or a handshake can outlast any timeout."""
        attempt: Future[PipelinedConnection] = Future()

        def connect() -> None:
            try:
                pipeline = PipelinedConnection(self._settings)
                pipeline.exchange([(sql, ()) for sql in _SESSION], _CONNECT_SECONDS)
                attempt.set_result(pipeline)
            except Exception as error:  # Raised again in the caller.
                attempt.set_exception(error)

        self._attempt = attempt
        self._attempted, self._wait_until = monotonic(), monotonic() + wait
        threading.Thread(target=connect, daemon=True).start()
        return attempt


def _settings(url: str) -> dict[str, Any]:
    """Parse the URL. Our error replaces libpq's, which could quote the password."""
    try:
        given = conninfo_to_dict(url)
    except psycopg.Error:
        given = None
    if given is None or any("@" in str(given.get(key)) for key in ("host", "port", "dbname")):
        raise InputError(
            "The journal's URL must look like postgresql://user:password@host:5432/database. "
            "Percent-encode any @, / or % in the password, or give it in PGPASSWORD."
        )
    defaults = {"connect_timeout": _CONNECT_SECONDS, "fallback_application_name": "shortlist"}
    # Of several hosts libpq takes the first that answers, and a standby's reads are stale.
    return defaults | given | {"client_encoding": "UTF8", "target_session_attrs": "primary"}


def _failed(error: BaseException) -> JournalError:
    """Only the first line: the details may quote a row."""
    cause = str(error).partition("\n")[0].rstrip(".") or "no answer"
    return JournalError(f"The journal on PostgreSQL failed: {cause}.")
