"""The Python clients of the HTTP API. They need only httpx and msgspec, so they import quickly."""

import asyncio
import functools
import random
import secrets
import time
from collections.abc import Callable, Coroutine, Iterable
from dataclasses import dataclass
from time import monotonic
from types import MethodType
from typing import (
    Any,
    Concatenate,
    Generic,
    NamedTuple,
    ParamSpec,
    Self,
    TypeVar,
    Unpack,
    overload,
)
from urllib.parse import quote

import httpx
import msgspec

from shortlist.api.audience import Audience
from shortlist.api.errors import NotFoundError, error_type
from shortlist.api.insights import DEFAULT_DAYS, Insights
from shortlist.api.page import PageAnswer
from shortlist.api.reports import ExperimentReports, Status
from shortlist.api.schema import GENERATED_ID_PREFIX, Answer, Problem, Sample
from shortlist.api.writes import Accepted, AcceptedEvents, ItemRecord, UserRecord
from shortlist.arguments import AudienceRequest, Event, Id, ItemChange, Request, UserChange, to_json
from shortlist_index.errors import InputError, ShortlistError, UnavailableError

Result = TypeVar("Result")

_FIRST_PAUSE_SECONDS = 0.05


@dataclass(slots=True)
class Call(Generic[Result]):
    """One HTTP call, and the type that its answer decodes to."""

    method: str
    path: str
    result: type[Result]
    body: bytes | None = None
    is_repeatable: bool = True
    """Whether sending it twice has the effect of sending it once."""


class Endpoint(NamedTuple):
    """A server's address, with the headers, timeout and retries of every call to it."""

    url: str
    headers: dict[str, str]
    timeout: float
    retries: int


class Attempts(Generic[Result]):
    """The attempts at one call: its deadline, retries and backoff. Both clients use it."""

    def __init__(self, endpoint: Endpoint, call: Call[Result]) -> None:
        self._endpoint, self._call = endpoint, call
        self._deadline = monotonic() + endpoint.timeout
        self._failures = 0
        self._retry_after = 0.0

    def request(self) -> httpx.Request:
        """The next attempt, which has the time that is left."""
        endpoint, call = self._endpoint, self._call
        left = httpx.Timeout(max(self._deadline - monotonic(), 0.001))
        return httpx.Request(
            call.method,
            endpoint.url + call.path,
            headers=endpoint.headers,
            content=call.body,
            extensions={"timeout": left.as_dict()},
        )

    def result(self, response: httpx.Response) -> Result:
        if not response.is_success:
            retry_after = response.headers.get("retry-after", "")
            self._retry_after = float(retry_after) if retry_after.isdecimal() else 0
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
        pause, self._retry_after = self._retry_after + backoff, 0
        self._failures += 1
        is_safe = self._call.is_repeatable or isinstance(failure, httpx.ConnectError)
        has_time = monotonic() + pause < self._deadline
        if is_safe and has_time and self._failures <= self._endpoint.retries:
            return pause
        if isinstance(failure, UnavailableError):
            raise failure
        place = httpx.URL(self._endpoint.url).netloc.decode()  # Without any password.
        raise UnavailableError(f"Shortlist at {place} did not answer: {failure!r}.") from failure


def _error_of(response: httpx.Response) -> ShortlistError:
    status = response.status_code
    kind = error_type(status)
    try:
        problem = msgspec.json.decode(response.content, type=Problem)
    except msgspec.DecodeError:  # A proxy's page, or another server's.
        detail = f"The answer was {status} {response.reason_phrase}, and not from Shortlist."
        problem = Problem(response.reason_phrase, status, detail)
        kind = ShortlistError if kind is NotFoundError else kind  # The item may well exist.
    error = kind(problem.detail)
    error.status, error.request_id = status, problem.request_id
    return error


Params = ParamSpec("Params")


class Operation(Generic[Params, Result]):
    """A decorator that turns a function which returns a Call into a method that sends it.

    The method blocks on `Client`, and is awaited on `AsyncClient`.
    """

    def __init__(self, describe: Callable[Concatenate[Any, Params], Call[Result]]) -> None:
        @functools.wraps(describe)
        def perform(client: Any, /, *args: Params.args, **kwargs: Params.kwargs) -> Any:
            return client._perform(describe(client, *args, **kwargs))

        self._perform = perform

    @overload
    def __get__(self, client: None, owner: type) -> Callable[Concatenate[Self, Params], Any]: ...
    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[Params, Result]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[Params, Coroutine[Any, Any, Result]]: ...
    def __get__(self, client: object, owner: type) -> Callable[..., Any]:
        return self._perform if client is None else MethodType(self._perform, client)


class Calls:
    """The methods of the API, written once for both clients."""

    @Operation
    def retrieve(self, **request: Unpack[Request]) -> Call[Answer]:
        """The best k items. It takes the fields of POST /v1/retrieve."""
        return Call("POST", "/v1/retrieve", Answer, to_json(request))

    @Operation
    def page(self, rows: Iterable[Request], **shared: Unpack[Request]) -> Call[PageAnswer]:
        """An answer for each row, with no item in two. `shared` fields hold for every row."""
        return Call("POST", "/v1/page", PageAnswer, to_json({**shared, "rows": [*rows]}))

    @Operation
    def audience(self, **request: Unpack[AudienceRequest]) -> Call[Audience]:
        """The likeliest users for the `seed` items. It takes the fields of POST /v1/audience."""
        return Call("POST", "/v1/audience", Audience, to_json(request))

    @Operation
    def add_events(self, events: Iterable[Event]) -> Call[AcceptedEvents]:
        """Record what users did. An event with no id is given one, so a retry counts once."""
        named = [
            {**event, "id": _generated_id()} if event.get("id") is None else event
            for event in events
        ]
        return Call("POST", "/v1/events", AcceptedEvents, to_json({"events": named}))

    @Operation
    def put_items(self, items: Iterable[ItemChange], create: bool = True) -> Call[Accepted]:
        """Add items, or change their fields or vectors. Without `create`, each must exist."""
        return Call("PUT", "/v1/items", Accepted, to_json({"items": [*items], "create": create}))

    @Operation
    def get_item(self, item_id: Id) -> Call[ItemRecord]:
        """An item's fields. Raises NotFoundError."""
        return Call("GET", f"/v1/items/{_segment(item_id)}", ItemRecord)

    @Operation
    def delete_item(self, item_id: Id) -> Call[Accepted]:
        """Never return this item, until it is put again."""
        return Call("DELETE", f"/v1/items/{_segment(item_id)}", Accepted)

    @Operation
    def put_users(self, users: Iterable[UserChange]) -> Call[Accepted]:
        """Change users' fields, follows and aliases."""
        return Call("PUT", "/v1/users", Accepted, to_json({"users": [*users]}))

    @Operation
    def get_user(self, user_id: Id) -> Call[UserRecord]:
        """A user's fields and history. Raises NotFoundError."""
        return Call("GET", f"/v1/users/{_segment(user_id)}", UserRecord)

    @Operation
    def erase_user(self, user_id: Id) -> Call[Accepted]:
        """Erase a user's past, and keep it out of every release."""
        return Call("DELETE", f"/v1/users/{_segment(user_id)}", Accepted)

    @Operation
    def status(self) -> Call[Status]:
        """What is being served, and the last minute's latency against the budget."""
        return Call("GET", "/v1/status", Status)

    @Operation
    def experiments(self) -> Call[ExperimentReports]:
        """A report on each experiment of shortlist.toml."""
        return Call("GET", "/v1/experiments", ExperimentReports)

    @Operation
    def insights(self, days: int = DEFAULT_DAYS) -> Call[Insights]:
        """Each scenario's impressions, clicks, conversions and attributed value, by day."""
        return Call("GET", f"/v1/insights?days={_segment(days)}", Insights)

    @Operation
    def sample(self, count: int = 10) -> Call[Sample]:
        """Some users and items, to try requests with."""
        return Call("GET", f"/v1/sample?count={_segment(count)}", Sample)


def _generated_id() -> str:
    return GENERATED_ID_PREFIX + secrets.token_hex(12)


def _segment(given: Id) -> str:
    """Percent-encode an id, dots included, so that `.` and `..` are not read as path steps."""
    return quote(str(given), safe="").replace(".", "%2E")


_LOCAL = "http://127.0.0.1:8080"
_POOL = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=60)
"""A server keeps an idle connection for 75 seconds."""


class Client(Calls):
    """A blocking client. It keeps its connections open, and is safe to share between threads.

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
        self._endpoint = _endpoint(url, key, timeout, retries)
        self._http = httpx.Client(transport=transport or httpx.HTTPTransport(limits=_POOL))

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _perform(self, call: Call[Result]) -> Result:
        attempts = Attempts(self._endpoint, call)
        while True:
            try:
                return attempts.result(self._http.send(attempts.request()))
            except (httpx.RequestError, UnavailableError) as failure:
                time.sleep(attempts.pause_after(failure))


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
        self._endpoint = _endpoint(url, key, timeout, retries)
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
        attempts = Attempts(self._endpoint, call)
        while True:
            try:
                return attempts.result(await self._http.send(attempts.request()))
            except (httpx.RequestError, UnavailableError) as failure:
                await asyncio.sleep(attempts.pause_after(failure))


def _endpoint(url: str, key: str | None, timeout: float, retries: int) -> Endpoint:
    if not url.startswith(("http://", "https://")):
        raise InputError(f"The URL must start with http:// or https://, as in {_LOCAL}.")
    headers = {"Content-Type": "application/json"}
    if key := (key or "").strip():  # A secret read from a file often ends in a line break.
        headers["Authorization"] = f"Bearer {key}"
    return Endpoint(url.rstrip("/"), headers, timeout, retries)
