"""The route that finds the users for some items."""

import asyncio

from fastapi import APIRouter, Request, Response

from shortlist.api.audience import Audience, AudienceRequest
from shortlist.api.schema import parse
from shortlist.engine import Engine
from shortlist.server.bodies import read_body
from shortlist.server.routes.docs import documented
from shortlist_index.errors import UnavailableError

_MAX_WAITING = 8


def audience_routes(engine: Engine) -> APIRouter:
    router, turn, places = (
        APIRouter(tags=["Retrieve"]),
        asyncio.Lock(),
        asyncio.Semaphore(_MAX_WAITING),
    )
    example = {"seed": ["sku-0148"], "k": 5}

    @router.post("/v1/audience", openapi_extra=documented(Audience, AudienceRequest, example))
    async def audience(request: Request) -> Response:
        """Who is likeliest to take up some items, and has not yet. It needs the admin key."""
        body = await read_body(request.scope, request.receive)
        if places.locked():
            raise UnavailableError("Too many audiences are waiting. Ask again shortly.")
        async with places, turn:  # Each reads every user, so one runs at a time, off the loop.
            found = await asyncio.to_thread(
                lambda: engine.find_audience(parse(body, AudienceRequest))
            )
        return Response(found, media_type="application/json")

    return router
