"""The route that finds the users for some items."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

from fastapi import APIRouter, Request, Response

from shortlist.api.audience import Audience, AudienceRequest
from shortlist.api.schema import parse
from shortlist.engine import Engine
from shortlist.server.bodies import read_body
from shortlist.server.routes.docs import documented
from shortlist_index.errors import UnavailableError

_MAX_WAITING = 8


def audience_routes(engine: Engine) -> APIRouter:
    router, places = APIRouter(tags=["Retrieve"]), asyncio.Semaphore(_MAX_WAITING)
    thread = ThreadPoolExecutor(1, "audience", initializer=_lower_priority)
    example = {"seed": ["sku-0148"], "k": 5}

    @router.post("/v1/audience", openapi_extra=documented(Audience, AudienceRequest, example))
    async def audience(request: Request) -> Response:
        """Who is likeliest to take up some items, and has not yet. It needs the admin key."""
        body = await read_body(request.scope, request.receive)
        if places.locked():
            raise UnavailableError("Too many audiences are waiting. Ask again shortly.")
        async with places:  # Each reads every user, so one runs at a time, off the loop.
            found = await asyncio.get_running_loop().run_in_executor(
                thread, lambda: engine.find_audience(parse(body, AudienceRequest))
            )
        return Response(found, media_type="application/json")

    return router


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere, this would slow the whole process.
        os.nice(10)
