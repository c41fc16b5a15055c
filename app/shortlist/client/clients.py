"""The two ways to wait for an answer."""

import asyncio
import time
from typing import Self

import httpx

from shortlist.client.calls import Calls
from shortlist.client.exchange import Call, Exchange, Result, Server
from shortlist_index.errors import InputError, UnavailableError

_LOCAL = "http://127.0.0.1:8080"
_POOL = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=60)
"""A server keeps an idle connection for 75 seconds."""


class Client(Calls):
    """Keeps its connections open, and is safe to share between threads.

    `timeout` is in seconds, for a call with all its retries. A `transport` of your own can add
    a proxy or a certificate; the environment's proxy is not used.
    """

    def __init__(
        self,
        url: str = _LOCAL,
        key: str | None = None,
        *,
        timeout: float = 10,
        retries: int = 2,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._server = _server(url, key, timeout, retries)
        self._http = httpx.Client(transport=transport or httpx.HTTPTransport(limits=_POOL))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _perform(self, call: Call[Result]) -> Result:
        exchange = Exchange(self._server, call)
        while True:
            try:
                return exchange.result(self._http.send(exchange.request()))
            except (httpx.RequestError, UnavailableError) as failure:
                time.sleep(exchange.pause_after(failure))


class AsyncClient(Calls):
    """`Client`, for asyncio."""

    def __init__(
        self,
        url: str = _LOCAL,
        key: str | None = None,
        *,
        timeout: float = 10,
        retries: int = 2,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._server = _server(url, key, timeout, retries)
        self._http = httpx.AsyncClient(
            transport=transport or httpx.AsyncHTTPTransport(limits=_POOL)
        )

    async def aclose(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _perform(self, call: Call[Result]) -> Result:
        exchange = Exchange(self._server, call)
        while True:
            try:
                return exchange.result(await self._http.send(exchange.request()))
            except (httpx.RequestError, UnavailableError) as failure:
                await asyncio.sleep(exchange.pause_after(failure))


def _server(url: str, key: str | None, timeout: float, retries: int) -> Server:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"The URL must start with http:// or https://, as in {_LOCAL}.")
    headers = {"Content-Type": "application/json"}
    if key := (key or "").strip():  # A secret read from a file often ends in a line break.
        headers["Authorization"] = f"Bearer {key}"
    return Server(url.rstrip("/"), headers, timeout, retries)
