"""The routes that write events, items and users, and read one back."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import APIRouter, Path, Request, Response
from starlette.convertors import PathConvertor, register_url_convertor
from xxhash import xxh3_128_hexdigest

from shortlist.api import segment
from shortlist.api.schema import GENERATED_ID_PREFIX, parse
from shortlist.api.segment import AcceptedCalls, SegmentCalls
from shortlist.api.writes import (
    Accepted,
    AcceptedEvents,
    Events,
    ItemChanges,
    ItemRecord,
    UserChanges,
    UserRecord,
)
from shortlist.engine import Engine
from shortlist.server.bodies import json_response, read_body
from shortlist.server.routes.docs import documented
from shortlist.server.token_policy import TokenPolicy
from shortlist.server.tokens import TOKEN_USER
from shortlist_index.errors import UnavailableError

_THREADS = 16
_MAX_WAITING = 256

# What the examples delete is not what they read, so that they work in any order.
_ItemId = Annotated[str, Path(openapi_examples={"item": {"value": "sku-0001"}})]
_UserId = Annotated[str, Path(openapi_examples={"user": {"value": "u1"}})]
_DeletedItemId = Annotated[str, Path(openapi_examples={"item": {"value": "sku-new"}})]
_ErasedUserId = Annotated[str, Path(openapi_examples={"user": {"value": "u3"}})]


class _AnyText(PathConvertor):
    """A path parameter that takes any text. Starlette's `path` would read "a\\n" as "a"."""

    regex = "(?s:.*)"


class _Background:
    """A thread pool with a bounded queue, which keeps slow work off the event loop."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS)
        self._waiting = 0

    async def __call__(self, work: Callable[[], object]) -> Response:
        if self._waiting >= _MAX_WAITING:
            raise UnavailableError("Too many writes are waiting. Send this one again shortly.")
        self._waiting += 1
        try:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, lambda: json_response(work()))
        finally:
            self._waiting -= 1


def _id_prefix(request: Request) -> str | None:
    """Events with no id get one from the `Idempotency-Key`, so that a proxy may send them again."""
    key = request.headers.get("idempotency-key")
    return key and f"{GENERATED_ID_PREFIX}{xxh3_128_hexdigest(key.encode())}-"


def _with_ids(body: Events, id_prefix: str | None) -> Events:
    if id_prefix:
        for line, event in enumerate(body.events):
            if event.id is None:
                event.id = f"{id_prefix}{line}"
    return body


def writing_routes(engine: Engine, policy: TokenPolicy) -> APIRouter:
    register_url_convertor("any_text", _AnyText())
    router, background = APIRouter(tags=["Write"]), _Background()
    # With an id, an example that was edited and sent again could be taken for a retry.
    event = {"user": "u1", "item": "sku-0001", "type": "purchase", "value": 19}
    item = {"id": "sku-new", "fields": {"title": "Trail running shoes", "price": 79.5}}
    user = {"id": "u1", "follow": ["Pacewick"], "aliases": ["visitor-42"]}
    call = {
        "type": "track",
        "event": "Order Completed",
        "userId": "u1",
        "properties": {"products": [{"product_id": "sku-0001", "price": 19, "quantity": 2}]},
    }

    @router.post(
        "/v1/events", openapi_extra=documented(AcceptedEvents, Events, {"events": [event]})
    )
    async def add_events(request: Request) -> Response:
        """Record what users did. It counts from the next request."""
        body = await read_body(request.scope, request.receive)
        prefix, token_user = _id_prefix(request), request.scope[TOKEN_USER]
        if token_user is not None:
            policy.admit(token_user, len(body))

        def write() -> AcceptedEvents:
            batch = parse(body, Events)
            if token_user is not None:
                policy.check_events(batch.events, token_user)
            return engine.write_events(_with_ids(batch, prefix), token_user)

        return await background(write)

    @router.post(segment.BATCH_PATH, include_in_schema=False)
    @router.post(segment.PATH, openapi_extra=documented(AcceptedCalls, SegmentCalls, call))
    async def add_segment_calls(request: Request) -> Response:
        """Record Segment's `track`, `identify` and `alias` calls, singly or in a batch."""
        body = await read_body(request.scope, request.receive)
        prefix = _id_prefix(request)
        return await background(lambda: engine.write_segment(parse(body, SegmentCalls), prefix))

    @router.put("/v1/items", openapi_extra=documented(Accepted, ItemChanges, {"items": [item]}))
    async def put_items(request: Request) -> Response:
        """Add items, or change their fields or vectors."""
        body = await read_body(request.scope, request.receive)
        return await background(lambda: engine.write_items(parse(body, ItemChanges)))

    @router.get("/v1/items/{id:any_text}", openapi_extra=documented(ItemRecord))
    async def get_item(id: _ItemId) -> Response:
        """An item's fields."""
        return await background(lambda: engine.get_item(id))

    @router.delete("/v1/items/{id:any_text}", openapi_extra=documented(Accepted))
    async def delete_item(id: _DeletedItemId) -> Response:
        """Never return this item, until it is put again."""
        return await background(lambda: engine.delete_item(id))

    @router.put("/v1/users", openapi_extra=documented(Accepted, UserChanges, {"users": [user]}))
    async def put_users(request: Request) -> Response:
        """Change users' fields, follows and aliases."""
        body = await read_body(request.scope, request.receive)
        return await background(lambda: engine.write_users(parse(body, UserChanges)))

    @router.get("/v1/users/{id:any_text}", openapi_extra=documented(UserRecord))
    async def get_user(id: _UserId) -> Response:
        """A user's fields and history."""
        return await background(lambda: engine.get_user(id))

    @router.delete("/v1/users/{id:any_text}", openapi_extra=documented(Accepted))
    async def erase_user(id: _ErasedUserId) -> Response:
        """Erase a user's past, and keep it out of every release."""
        return await background(lambda: engine.erase_user(id))

    return router
