"""uvicorn's HTTP protocol, with what only the connection can do.

It tells when a request's bytes arrived, refuses a request that there is no time for before any
work is spent on it, and holds heads and bodies to limits of size and time.
"""

import asyncio
import socket
import struct
import sys
import time
from time import perf_counter
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from shortlist.http.batcher import Batcher
from shortlist.http.problems import problem
from shortlist.http.retrieve import ARRIVED, PATH
from shortlist_index.errors import OverloadError

MAX_HEAD_BYTES = 65_000
MAX_CONNECTIONS = 10_000
PATIENCE_SECONDS = 10
"""For a whole request to arrive, and for a caller to read its answer."""

_PATH = PATH.encode()
_LAST_DATA_MS = struct.Struct("52xI")  # tcpi_last_data_recv, in Linux's tcp_info.
_COARSE_CLOCK = 6
_TICK_SECONDS = time.clock_getres(_COARSE_CLOCK) if sys.platform == "linux" else None


def _on_the_wire(error: Exception, is_last: bool) -> bytes:
    response = problem(error)
    headers = [*response.raw_headers, *[(b"connection", b"close")] * is_last]
    head = b"".join(b"%s: %s\r\n" % it for it in headers)
    return STATUS_LINE[response.status_code] + head + b"\r\n" + bytes(response.body)


_OVERLOADED = _on_the_wire(OverloadError(), is_last=False)


class _Joining:
    """Sends an answer's head together with its body, where uvicorn would make two system calls."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.writelines((self._head, data))
            self._head = b""
        elif data.startswith(b"HTTP/1.1 200") and data.endswith(b"\r\n\r\n"):
            self._head = data
        else:
            self._transport.write(data)

    def flush(self) -> None:
        if self._head:
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Protocol(HttpToolsProtocol):
    def __init__(self, batcher: Batcher, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._batcher = batcher
        self._is_shed = False
        self._head_bytes: int | None = 0
        """None once the head has ended."""
        self._waiting_since: float | None = perf_counter()
        """Since when it has been the caller's turn, in the middle of a request or an answer."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._joining = _Joining(transport)
        self._socket_option = transport.get_extra_info("socket").getsockopt
        super().connection_made(self._joining)  # type: ignore[arg-type]
        if len(self.connections) > MAX_CONNECTIONS:
            self._end_with(OverloadError())

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None and self._waiting_since:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self._end_with(_head_too_large())

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._waiting_since = arrived = perf_counter()
        if _TICK_SECONDS:
            info = self._socket_option(socket.IPPROTO_TCP, socket.TCP_INFO, _LAST_DATA_MS.size)
            if waited := _LAST_DATA_MS.unpack(info)[0] / 1000:
                # The kernel counts in ticks, so a single one may stand for no wait at all.
                if waited < 1.5 * _TICK_SECONDS:
                    waited = min(waited, self._batcher.busy_seconds(arrived))
                arrived -= waited
        self.scope[ARRIVED] = arrived  # type: ignore[literal-required]
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._is_shed = (
            self.url.startswith(_PATH)
            and (self.cycle is None or self.cycle.response_complete)
            and not self.expect_100_continue
            and self._batcher.sheds(self.scope[ARRIVED])  # type: ignore[literal-required]
        )
        if not self._is_shed:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._is_shed:
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._waiting_since = None
        if not self._is_shed:
            super().on_message_complete()
        elif self.parser.should_keep_alive():
            self.transport.write(_OVERLOADED)
            super().on_response_complete()
        else:
            self._end_with(OverloadError())

    def on_response_complete(self) -> None:
        self._joining.flush()
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._waiting_since = perf_counter()
        super().pause_writing()

    def resume_writing(self) -> None:
        self._waiting_since = None
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        is_long = len(self.url) > MAX_HEAD_BYTES if hasattr(self, "url") else False
        self._end_with(
            _head_too_large() if is_long else HTTPException(400, "This is not HTTP/1.1.")
        )

    def end_if_slow(self, now: float) -> None:
        if self._waiting_since and now - self._waiting_since > PATIENCE_SECONDS:
            if self.transport.get_write_buffer_size():
                self.transport.abort()
            else:
                detail = f"The request took past the limit of {PATIENCE_SECONDS} s to arrive."
                self._end_with(HTTPException(408, detail))

    def _end_with(self, error: Exception) -> None:
        if not self.transport.is_closing():
            self.transport.write(_on_the_wire(error, is_last=True))
            self.transport.close()


def _head_too_large() -> HTTPException:
    detail = f"The URL and headers are past the limit of {MAX_HEAD_BYTES:,} bytes. Use POST."
    return HTTPException(431, detail)
