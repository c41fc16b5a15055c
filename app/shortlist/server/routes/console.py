"""The console's routes: its static files, and the admin calls that only it makes."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from starlette.exceptions import HTTPException

from shortlist.api import schema
from shortlist.api.reports import ReleaseSummary
from shortlist.config import CONFIG_FILE
from shortlist.engine import Engine, preview, promotion
from shortlist.engine.field_values import field_values
from shortlist.release import summaries
from shortlist.server import console_settings, heartbeats
from shortlist.server.bodies import json_response, read_body
from shortlist.server.metrics import Telemetry
from shortlist.server.origins import IMAGE_ORIGINS, origins
from shortlist_index.errors import InputError, ReleaseError
from shortlist_index.limits import MAX_ID_BYTES
from shortlist_index.store.location import open_store
from shortlist_models.metrics import widest_margin

_FOLDER = Path(__file__).parents[2] / "console"
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src {}; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
"""The last two make the browser refuse to parse any string as markup."""

_Text = Annotated[str, Query(max_length=MAX_ID_BYTES)]


def console_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router, image_origins = APIRouter(include_in_schema=False), origins(IMAGE_ORIGINS)
    router.include_router(_file_routes(image_origins))
    for calls in (
        _server_routes(engine, telemetry, image_origins),
        _trying_routes(engine),
        _release_routes(engine, telemetry),
    ):
        router.include_router(calls, prefix="/v1/console")
    return router


def _file_routes(image_origins: list[str]) -> APIRouter:
    router = APIRouter()
    files = {path.name: path for path in _FOLDER.iterdir() if path.suffix in _MEDIA_TYPES}
    headers = {
        "Content-Security-Policy": _POLICY.format(" ".join(["'self'", *image_origins])),
        "Referrer-Policy": "same-origin",
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-cache",
    }

    @router.get("/")
    async def page() -> Response:
        return await file("index.html")

    @router.get("/console/{name}")
    async def file(name: str) -> Response:
        if not (path := files.get(name)):
            raise HTTPException(404)
        return FileResponse(path, headers=headers, media_type=_MEDIA_TYPES[path.suffix])

    return router


def _server_routes(engine: Engine, telemetry: Telemetry, image_origins: list[str]) -> APIRouter:
    router = APIRouter()
    settings = {
        "label": console_settings.label(),
        "image_origins": image_origins,
        "config_file": str(engine.home / CONFIG_FILE),
    }

    @router.get("/server")
    def server() -> Response:
        """Every open page asks for this each second, so it reads no journal and no store."""
        workers = heartbeats.worker_states(telemetry.folder, engine)
        return json_response({"workers": workers, **settings})

    @router.get("/timeline")
    def timeline() -> Response:
        return json_response(telemetry.timeline())

    return router


def _trying_routes(engine: Engine) -> APIRouter:
    router, counting = APIRouter(), asyncio.Lock()

    @router.get("/choices")
    def choices() -> Response:
        with engine.current() as view:
            fields, scenarios = dict(view.items.attributes.fields), [*view.config.scenarios]
        title = preview.title_field(fields)
        return json_response({"scenarios": scenarios, "fields": fields, "title": title})

    @router.get("/items")
    def items(text: Annotated[str, Query(max_length=schema.MAX_QUERY_CHARACTERS)]) -> Response:
        return json_response(preview.find_items(engine, text))

    @router.get("/values")
    async def values(field: _Text, text: _Text = "") -> Response:
        async with counting:  # One at a time, however fast someone types.
            return json_response(await asyncio.to_thread(field_values, engine, field, text))

    @router.get("/history")
    def history(
        user: _Text, count: Annotated[int, Query(ge=1, le=schema.MAX_LIST)], others: bool = False
    ) -> Response:
        return json_response(preview.history(engine, user, count, others))

    @router.post("/preview")
    async def answer(request: Request) -> Response:
        parsed = schema.parse(await read_body(request.scope, request.receive), schema.Request)
        return json_response(await asyncio.to_thread(preview.preview, engine, parsed))

    return router


def _release_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    """Plain functions, which FastAPI runs in threads: a checksum reads a whole release."""
    router, store = APIRouter(), open_store(engine.home)

    @router.get("/releases")
    def releases() -> Response:
        return json_response([*map(_with_margins, summaries(store))])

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
        heartbeats.beat(telemetry.folder, engine)
        return releases()

    return router


def _with_margins(release: ReleaseSummary) -> dict[str, Any]:
    margins = release.quality and {
        name: widest_margin(getattr(release.quality, name), release.quality.cases)
        for name in ("ndcg_at_10", "recall_at_100")
    }
    return dict(release, margins=margins)
