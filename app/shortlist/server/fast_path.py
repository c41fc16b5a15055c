"""The fast path: subclasses of uvicorn's server and HTTP protocol that use its internals.

An ordinary retrieve request goes straight to the app's `Retriever`. Through ASGI, the task, the
messages and the timers took about a quarter of a request's time at k = 100. No other module touches
these internals, and they are why uvicorn's version is pinned.

The plain version is `Retriever.__call__`, the ASGI route that a mounted app uses.
tests/app/test_real_clients.py sends the same requests both ways, and tests/app/test_interfaces.py
compares the fast path's answers with the Engine's.
"""

import asyncio
import socket
import struct
import sys
import time
from functools import partial
from time import perf_counter
from typing import Any

import uvicorn
from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from starlette.exceptions import HTTPException
from starlette.responses import Response
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from shortlist.api.errors import OverloadError
from shortlist.server.app import App
from shortlist.server.bodies import check_encoding, problem
from shortlist.server.cors import header_lines
from shortlist.server.routes.retrieve import ARRIVED, CHEAP_BYTES, PAGE_PATH, PATH, PREVIEW

MAX_HEAD_BYTES = 65_000
MAX_CONNECTIONS = 10_000
MAX_PIPELINED = 1000
"""Requests queued on one connection. uvicorn reads more after each answer, and sets no limit."""
TIMEOUT_SECONDS = 10
"""For a whole request to arrive, and for a caller to read its answer."""

_ACCEPT_PAUSE_SECONDS = 0.1
_PATH, _PAGE_PATH = _PATHS = PATH.encode(), PAGE_PATH.encode()
_WITH_QUERY = _PATH + b"?"
_UNUSUAL_HEADERS = frozenset({b"content-encoding", b"expect", b"transfer-encoding", b"upgrade"})
_LAST_DATA_MS = struct.Struct("52xI")  # tcpi_last_data_recv, in Linux's tcp_info.
_COARSE_CLOCK = 6
_TICK_SECONDS = time.clock_getres(_COARSE_CLOCK) if sys.platform == "linux" else None


def _on_the_wire(response: Response) -> bytes:
    """A response's headers and body as bytes, without the status line."""
    head = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
    return head + b"\r\n" + bytes(response.body)


_OVERLOADED = _on_the_wire(problem(OverloadError()))
_ANSWER_HEAD = (
    b"content-type: application/json\r\ncache-control: no-store\r\ncontent-length: %d\r\n\r\n"
)


class _DirectCycle:
    """A stand-in for uvicorn's record of a request, so that pipelining and draining still work."""

    message_event = asyncio.Event()
    response_complete = response_started = disconnected = False
    keep_alive = True
    cors_lines = b""


class FastPathProtocol(HttpToolsProtocol):
    """One HTTP connection, with a fast path for retrieve requests.

    It also records when a request's bytes arrived, limits the size and the time of heads and
    bodies, and ignores offers to upgrade the protocol.
    """

    def __init__(self, app: App, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._app, self._batcher = app, app.retriever.batcher
        self._cors_lines = header_lines(app.origins)
        self._direct_body: bytes | None = None
        """None for a request that goes through ASGI."""
        self._head_without_upgrade = b""
        self._arrived = self._last_drained = perf_counter()
        self._requests_read = 0
        self._head_bytes: int | None = 0
        """None once the head has ended."""
        self._waiting_since: float | None = self._arrived
        """None between requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        # uvloop's stand-in for the socket would build a real one for every option that is read.
        self._socket = socket.socket(fileno=transport.get_extra_info("socket").fileno())
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            self._end_with(OverloadError())

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket.detach()  # The transport closes it.
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        before = self._requests_read
        self._unset_keepalive_if_required()
        while data:
            try:
                self.parser.feed_data(data)
                break
            except HttpParserUpgrade as upgrade:
                # The parser has skipped the body, so a new one reads the request again.
                data = self._head_without_upgrade + data[upgrade.args[0] :]
                self._head_without_upgrade, self.parser = b"", HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # As uvicorn's.
            except HttpParserError:
                is_long = len(getattr(self, "url", b"")) > MAX_HEAD_BYTES
                return self._end_with(_head_too_large() if is_long else _not_http())
        if len(self.pipeline) > MAX_PIPELINED:
            self.transport.abort()  # A refusal would be taken for the answer to the first of them.
        elif self._head_bytes is not None and self._requests_read == before:  # It was all head.
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._end_with(_head_too_large())

    def eof_received(self) -> bool:  # type: ignore[override]
        """A caller that has sent whole requests and closed its side may still be reading."""
        self.shutdown()
        return self._waiting_since is None

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._waiting_since = arrived = perf_counter()
        if _TICK_SECONDS:
            info = self._socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_MS.size)
            if waited := _LAST_DATA_MS.unpack(info)[0] / 1000:
                # The kernel counts in ticks, so a single one may stand for no wait at all.
                if waited < 1.5 * _TICK_SECONDS:
                    waited = min(waited, self._batcher.busy_seconds(arrived))
                arrived -= waited
        self._arrived = self.scope[ARRIVED] = arrived  # type: ignore[literal-required]
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if self._is_ordinary_retrieve():
            self._direct_body, self.cycle = b"", _DirectCycle()  # type: ignore[assignment]
            if self._cors_lines:
                origin = dict(self.headers).get(b"origin", b"")
                self.cycle.cors_lines = self._cors_lines.get(origin, b"")  # type: ignore[attr-defined]
            return None
        self._direct_body = None
        if not self.parser.should_upgrade():
            return super().on_headers_complete()
        method, version = self.parser.get_method(), self.parser.get_http_version().encode()
        if method == b"CONNECT":  # An upgrade whatever its headers say.
            raise _not_http()
        lines = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        start = b"%s %s HTTP/%s\r\n" % (method, self.url, version)
        self._head_without_upgrade = b"".join([start, *lines, b"\r\n"])

    def on_body(self, body: bytes) -> None:
        if self._direct_body is None:
            super().on_body(body)
        else:
            self._direct_body += body

    def on_message_complete(self) -> None:
        if self._head_without_upgrade:
            return
        self._waiting_since = None
        self._requests_read += 1
        if self._direct_body is None:
            super().on_message_complete()
        elif self._batcher.sheds(self._arrived):
            self._reply(self.cycle, 503, _OVERLOADED)
        else:
            is_body, is_page = self.url in _PATHS, self.url == _PAGE_PATH
            text = self._direct_body if is_body else self.url[len(_PATH) + 1 :]
            try:
                path = PAGE_PATH if is_page else PATH
                token_user = self._app.authenticator.check(path, self.scope)  # type: ignore[arg-type]
                if not text.isascii():
                    check_encoding(dict(self.headers), self._direct_body)
                reply, is_preview = partial(self._on_answer, self.cycle), PREVIEW in self.headers
                self._app.retriever.submit(
                    reply, text, is_body, self._arrived, is_preview, is_page, token_user
                )
            except Exception as error:
                self._refuse(self.cycle, self._app.problem(error))

    def _is_ordinary_retrieve(self) -> bool:
        """A short POST or a GET with no body, on a connection that is idle and will stay open."""
        if not self.url.startswith(_PATHS) or (self.cycle and not self.cycle.response_complete):
            return False
        parser, headers = self.parser, dict(self.headers)
        method, length = parser.get_method(), int(headers.get(b"content-length", 0))
        is_post = self.url in _PATHS and method == b"POST"
        return (
            (is_post or (method == b"GET" and not length and self.url.startswith(_WITH_QUERY)))
            and len(self.url) + length <= CHEAP_BYTES
            and _UNUSUAL_HEADERS.isdisjoint(headers)
            and parser.should_keep_alive()
            and parser.get_http_version() == "1.1"
            and not self.flow.write_paused
        )

    def _on_answer(self, cycle: Any, answer: bytes | Exception) -> None:
        if isinstance(answer, Exception):
            self._refuse(cycle, self._app.problem(answer))
        else:
            self._reply(cycle, 200, _ANSWER_HEAD % len(answer), answer)

    def _refuse(self, cycle: Any, response: Response) -> None:
        self._reply(cycle, response.status_code, _on_the_wire(response))

    def _reply(self, cycle: Any, status: int, *rest: bytes) -> None:
        cycle.response_complete = True
        if self.transport.is_closing():
            return
        ((_, date),) = self.server_state.default_headers  # uvicorn renews it once a second.
        between = b"\r\n" if cycle.keep_alive else b"\r\nconnection: close\r\n"
        parts = STATUS_LINE[status], cycle.cors_lines, b"date: ", date, between, *rest
        self.transport.write(b"".join(parts))
        if not cycle.keep_alive:
            self.transport.close()
        elif self.pipeline:
            self.on_response_complete()

    def resume_writing(self) -> None:
        self._last_drained = perf_counter()
        super().resume_writing()

    def end_if_slow(self, now: float) -> None:
        if not self.transport.get_write_buffer_size():
            self._last_drained = now
        if now - self._last_drained > TIMEOUT_SECONDS:
            self.transport.abort()
        elif self._waiting_since and now - self._waiting_since > TIMEOUT_SECONDS:
            detail = f"The request took past the limit of {TIMEOUT_SECONDS} s to arrive."
            self._end_with(HTTPException(408, detail))
        elif not self.timeout_keep_alive_task and now - self._arrived > self.timeout_keep_alive:
            self.shutdown()  # uvicorn has no timer after a direct answer, or after a blank line.

    def _end_with(self, error: Exception) -> None:
        if self.cycle:  # An unanswered request gets this error, and must send nothing more.
            self.cycle.disconnected = True
        if self.pipeline:
            return self.transport.abort()
        last = _DirectCycle()
        last.keep_alive = False
        self._refuse(last, problem(error))


class WorkerServer(uvicorn.Server):
    """A uvicorn server that accepts all waiting connections at once.

    A stock server accepts one between two batches. At twice a worker's capacity, that made new
    callers wait 3 s.
    """

    def __init__(self, config: uvicorn.Config, listener: socket.socket) -> None:
        super().__init__(config)
        self._listener = listener
        self._opening: set[asyncio.Task[object]] = set()
        listener.setblocking(False)
        listener.listen(config.backlog)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._watch()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().remove_reader(self._listener)
        await super().shutdown([self._listener])

    def end_slow_connections(self) -> None:
        now = perf_counter()
        for connection in [*self.server_state.connections]:
            connection.end_if_slow(now)  # type: ignore[union-attr]

    def _watch(self) -> None:
        if not self.should_exit:
            asyncio.get_running_loop().add_reader(self._listener, self._accept_all)

    def _accept_all(self) -> None:
        loop = asyncio.get_running_loop()
        protocol = partial(
            self.config.http_protocol_class,
            config=self.config,  # type: ignore[call-arg]
            server_state=self.server_state,
            app_state=self.lifespan.state,
        )
        for _ in range(self.config.backlog):
            try:
                connection, _ = self._listener.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError:  # Out of file descriptors, until some connection closes.
                loop.remove_reader(self._listener)
                loop.call_later(_ACCEPT_PAUSE_SECONDS, self._watch)
                return
            opening = loop.create_task(loop.connect_accepted_socket(protocol, connection))
            self._opening.add(opening)
            opening.add_done_callback(self._opening.discard)


def _not_http() -> HTTPException:
    return HTTPException(400, "This is not HTTP/1.1, or `Content-Length` is not the body's length.")


def _head_too_large() -> HTTPException:
    detail = f"The URL and headers are past the limit of {MAX_HEAD_BYTES:,} bytes. Use POST."
    return HTTPException(431, detail)
