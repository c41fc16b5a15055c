"""The few untimed calls that load tests and benchmarks make to a server."""

import os
from contextlib import closing
from dataclasses import dataclass, field
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import Self, TypeVar
from urllib.parse import urlsplit

import msgspec

from shortlist_index.errors import InputError

KEY_VARIABLE = "SHORTLIST_ADMIN_KEY"
TIMEOUT_S = 10

T = TypeVar("T")


class Latency(msgspec.Struct):
    """The latency section of /v1/status."""

    budget_ms: float
    p99_ms: float | None = None


class Status(msgspec.Struct):
    """The part of /v1/status that load tests read."""

    latency: Latency
    release: str = ""


@dataclass(frozen=True)
class Api:
    """A JSON client for one server. It follows no proxy or redirect, so the key cannot leak."""

    url: str
    key: str | None = field(default=None, repr=False)
    is_preview: bool = False
    """Whether to mark requests as previews, which experiments do not count."""

    @classmethod
    def from_url(cls, url: str) -> Self:
        """The server at a URL that the user gave, with the key from their environment."""
        if not url.startswith(("http://", "https://")):
            raise InputError(f"{url!r} is not a server's URL. Give one like http://127.0.0.1:8080.")
        key = os.environ.get(KEY_VARIABLE)
        if key and not (key.isascii() and key.isprintable()):
            raise InputError(f"{KEY_VARIABLE} holds a line break or a non-ASCII character. Fix it.")
        return cls(url.rstrip("/"), key, is_preview=True)

    @property
    def headers(self) -> dict[str, str]:
        access = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        preview = {"Shortlist-Preview": "true"} if self.is_preview else {}
        return {"Content-Type": "application/json", **access, **preview}

    def get(self, path: str, answer: type[T]) -> T:
        return self._call("GET", path, None, answer)

    def post(self, path: str, body: object, answer: type[T]) -> T:
        return self._call("POST", path, msgspec.json.encode(body), answer)

    def put(self, path: str, body: object, answer: type[T]) -> T:
        return self._call("PUT", path, msgspec.json.encode(body), answer)

    def delete(self, path: str) -> None:
        self._call("DELETE", path, None, object)

    def is_ready(self) -> bool:
        try:
            return self._send("GET", "/readyz", None)[0] == HTTPStatus.OK
        except InputError:
            return False

    def _call(self, method: str, path: str, body: bytes | None, answer: type[T]) -> T:
        status, content = self._send(method, path, body)
        call = f"{method} {self.url}{path}"
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise InputError(f"{call} answered {status}. Set {KEY_VARIABLE} to the server's key.")
        if status != HTTPStatus.OK:
            excerpt = content[:300].decode(errors="replace")
            raise InputError(f"{call} answered {status}: {excerpt!r}. Check the URL and options.")
        try:
            return msgspec.json.decode(content, type=answer)
        except msgspec.DecodeError as error:
            raise InputError(
                f"{call} did not answer as Shortlist does ({error}). Check the URL."
            ) from None

    def _send(self, method: str, path: str, body: bytes | None) -> tuple[int, bytes]:
        try:
            address = urlsplit(self.url)
            connect = HTTPSConnection if address.scheme == "https" else HTTPConnection
            with closing(connect(address.netloc, timeout=TIMEOUT_S)) as connection:
                connection.request(method, address.path + path, body, self.headers)
                response = connection.getresponse()
                return response.status, response.read()
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(
                f"Cannot reach {self.url}: {error}. Check the URL, or start `shortlist serve`."
            ) from None
