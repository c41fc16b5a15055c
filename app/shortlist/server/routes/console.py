"""The console's routes: its static files, and the admin calls that only it makes."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from shortlist.api import schema
from shortlist.engine import Engine, Job, promotion
from shortlist.engine.title_search import find_items, title_field
from shortlist.release import summaries
from shortlist.retrieval.pipeline import Stopwatch
from shortlist.server.bodies import json_response, read_body
from shortlist.server.metrics import Telemetry
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.store.location import open_store

_FOLDER = Path(__file__).parents[2] / "console"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""The last two make the browser refuse to parse any string as markup."""
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def console_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router = APIRouter(include_in_schema=False)
    router.include_router(_file_routes())
    router.include_router(_reading_routes(engine, telemetry), prefix="/v1/console")
    router.include_router(_release_routes(engine), prefix="/v1/console")
    return router


def _file_routes() -> APIRouter:
    router = APIRouter()
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}

    @router.get("/")
    async def page() -> Response:
        return await file("index.html")

    @router.get("/console/{name}")
    async def file(name: str) -> Response:
        if not (path := files.get(name)):
            raise HTTPException(404)
        return FileResponse(path, headers=_HEADERS, media_type=_MEDIA_TYPES[path.suffix])

    return router


def _reading_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router, scanning = APIRouter(), asyncio.Lock()

    @router.get("/timeline")
    async def timeline() -> Response:
        return json_response(await asyncio.to_thread(telemetry.timeline))

    @router.get("/choices")
    def choices() -> Response:
        with engine.current() as view:
            fields, scenarios = dict(view.items.attributes.fields), [*view.config.scenarios]
        title = title_field(fields)
        return json_response({"scenarios": scenarios, "fields": fields, "title": title})

    @router.get("/items")
    async def items(
        text: Annotated[str, Query(min_length=1, max_length=schema.MAX_ID_BYTES)],
        start: Annotated[int, Query(ge=0)] = 0,
    ) -> Response:
        async with scanning:  # One at a time, however fast someone types.
            return json_response(await asyncio.to_thread(find_items, engine, text, start))

    @router.post("/preview")
    async def preview(request: Request) -> Response:
        """What retrieve would answer, with no trace in the journal or the server's figures."""
        parsed = schema.parse(await read_body(request.scope, request.receive), schema.Request)
        job = Job(parsed, perf_counter(), is_preview=True)
        answered = await asyncio.to_thread(engine.answer_slowly, job, Stopwatch())
        return Response(answered.body, media_type="application/json")

    return router


def _release_routes(engine: Engine) -> APIRouter:
    """Plain functions, which FastAPI runs in threads: a checksum reads a whole release."""
    router, store = APIRouter(), open_store(engine.home)

    @router.get("/releases")
    def releases() -> Response:
        return json_response(summaries(store))

    @router.post("/releases/{id}/promote")
    def promote(id: str) -> Response:
        return switch(lambda: promotion.promote(store, id))

    @router.post("/releases/{id}/rollback")
    def rollback(id: str) -> Response:
        """`id` is the release that the page expects to return to, since the page may be old."""
        return switch(lambda: promotion.rollback(store, expected=id))

    def switch(change: Callable[[], object]) -> Response:
        try:
            change()
        except (InputError, ReleaseError) as error:
            raise HTTPException(409, str(error)) from None
        engine.refresh()
        return releases()

    return router
