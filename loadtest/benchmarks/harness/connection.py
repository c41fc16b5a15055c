"""An HTTP client on one kept-alive connection, which adds little to the time measured."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from http.client import HTTPConnection
from typing import NamedTuple, Self
from urllib.parse import urlsplit

import msgspec

from shortlist_index.errors import InputError


class Call(NamedTuple):
    """An HTTP request whose body is already encoded."""

    method: str
    path: str
    body: bytes

    @classmethod
    def of(cls, method: str, path: str, body: object) -> Self:
        return cls(method, path, msgspec.json.encode(body))


Send = Callable[[Call], bytes]


@contextmanager
def connected(url: str) -> Iterator[Send]:
    with closing(HTTPConnection(urlsplit(url).netloc, timeout=120)) as connection:

        def send(call: Call) -> bytes:
            connection.request(*call)
            response = connection.getresponse()
            content = response.read()
            if response.status != HTTPStatus.OK:
                raise InputError(f"{call.path} answered {response.status}: {content[:200]!r}.")
            return content

        connection.connect()
        yield send
