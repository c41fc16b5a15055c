"""One call, from its first attempt to its result. It does no I/O, so both clients share it."""

import random
from dataclasses import dataclass
from time import monotonic
from typing import Generic, NamedTuple, TypeVar

import httpx
import msgspec

from shortlist.schema import Problem
from shortlist_index.errors import (
    AccessError,
    InputError,
    NotFoundError,
    ShortlistError,
    UnavailableError,
)

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.05
_ERRORS: dict[int, type[ShortlistError]] = {
    **dict.fromkeys(range(400, 500), InputError),
    **dict.fromkeys((401, 403), AccessError),
    404: NotFoundError,
    **dict.fromkeys((408, 429, 502, 503, 504), UnavailableError),
}


@dataclass(slots=True)
class Call(Generic[Result]):
    method: str
    path: str
    result: type[Result]
    body: bytes | None = None
    is_repeatable: bool = True
    """Whether sending it twice has the effect of sending it once."""


class Server(NamedTuple):
    """Where calls go, and how hard they try."""

    url: str
    headers: dict[str, str]
    timeout: float
    retries: int


class Exchange(Generic[Result]):
    def __init__(self, server: Server, call: Call[Result]) -> None:
        self._server, self._call = server, call
        self._deadline = monotonic() + server.timeout
        self._failures = 0
        self._asked_pause = 0.0

    def request(self) -> httpx.Request:
        """The next attempt, which has the time that is left."""
        server, call = self._server, self._call
        left = httpx.Timeout(max(self._deadline - monotonic(), 0.001))
        return httpx.Request(
            call.method,
            server.url + call.path,
            headers=server.headers,
            content=call.body,
            extensions={"timeout": left.as_dict()},
        )

    def result(self, response: httpx.Response) -> Result:
        if not response.is_success:
            asked = response.headers.get("retry-after", "")
            self._asked_pause = float(asked) if asked.isdecimal() else 0
            raise _error_of(response)
        try:
            return msgspec.json.decode(response.content, type=self._call.result)
        except msgspec.DecodeError as error:
            raise ShortlistError(
                f"The answer is not one of Shortlist's ({error}). Check the client's URL."
            ) from None

    def pause_after(self, failure: httpx.RequestError | UnavailableError) -> float:
        """The seconds to wait before the next attempt. Raises if there is to be none."""
        # With jitter, so that the callers who were refused together do not return together.
        backoff = _FIRST_PAUSE_SECONDS * 2**self._failures * random.uniform(0.5, 1.5)
        pause, self._asked_pause = self._asked_pause + backoff, 0
        self._failures += 1
        is_safe = self._call.is_repeatable or isinstance(failure, httpx.ConnectError)
        has_time = monotonic() + pause < self._deadline
        if is_safe and has_time and self._failures <= self._server.retries:
            return pause
        if isinstance(failure, UnavailableError):
            raise failure
        place = httpx.URL(self._server.url).netloc.decode()  # Without any password.
        raise UnavailableError(f"Shortlist at {place} did not answer: {failure!r}.") from failure


def _error_of(response: httpx.Response) -> ShortlistError:
    status = response.status_code
    kind = _ERRORS.get(status, ShortlistError)
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
    except msgspec.DecodeError:  # A proxy's page, or another server's.
        detail = f"The answer was {status} {response.reason_phrase}, and not from Shortlist."
        problem = Problem(response.reason_phrase, status, detail)
        kind = ShortlistError if kind is NotFoundError else kind  # The item may well exist.
    error = kind(problem.detail)
    error.status, error.request_id = status, problem.request_id
    return error
