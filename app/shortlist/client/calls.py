"""Each call of the API, described once for both clients."""

import functools
import secrets
from collections.abc import Callable, Coroutine, Iterable
from types import MethodType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, Unpack, overload
from urllib.parse import quote

from shortlist.arguments import Event, Id, ItemChange, Request, UserChange, to_json
from shortlist.client.exchange import Call, Result
from shortlist.reports import ExperimentReports, Status
from shortlist.schema import (
    GENERATED_ID_PREFIX,
    Accepted,
    AcceptedEvents,
    Answer,
    ItemRecord,
    Sample,
    UserRecord,
)

if TYPE_CHECKING:
    from shortlist.client.clients import AsyncClient, Client

Given = ParamSpec("Given")


class Operation(Generic[Given, Result]):
    """Makes a description a method: one that blocks on `Client`, and is awaited on the other."""

    def __init__(self, describe: Callable[Concatenate[Any, Given], Call[Result]]) -> None:
        @functools.wraps(describe)
        def perform(client: Any, /, *args: Given.args, **kwargs: Given.kwargs) -> Any:
            return client._perform(describe(client, *args, **kwargs))

        self._perform = perform

    @overload
    def __get__(self, client: None, owner: type) -> Callable[Concatenate[Self, Given], Any]: ...
    @overload
    def __get__(self, client: "Client", owner: type) -> Callable[Given, Result]: ...
    @overload
    def __get__(
        self, client: "AsyncClient", owner: type
    ) -> Callable[Given, Coroutine[Any, Any, Result]]: ...
    def __get__(self, client: object, owner: type) -> Callable[..., Any]:
        return self._perform if client is None else MethodType(self._perform, client)


class Calls:
    @Operation
    def retrieve(self, **request: Unpack[Request]) -> Call[Answer]:
        """The best k items. It takes the fields of POST /v1/retrieve."""
        return Call("POST", "/v1/retrieve", Answer, to_json(request))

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
    def sample(self, count: int = 10) -> Call[Sample]:
        """Some users and items, to try requests with."""
        return Call("GET", f"/v1/sample?count={_segment(count)}", Sample)


def _generated_id() -> str:
    return GENERATED_ID_PREFIX + secrets.token_hex(12)


def _segment(given: Id) -> str:
    """Dots too, or the ids `.` and `..` would be taken for steps in the path."""
    return quote(str(given), safe="").replace(".", "%2E")
