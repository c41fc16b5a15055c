"""The routes that report on a server."""

import random
from typing import Annotated

from fastapi import APIRouter, Query, Response

from shortlist.engine import Engine
from shortlist.http.openapi import documented
from shortlist.http.telemetry import Telemetry
from shortlist.schema import MAX_LIST, IndexStatus, Sample, Status, encode_json
from shortlist_index.catalogue.ids import IdMap


def json_response(body: object) -> Response:
    return Response(encode_json(body), media_type="application/json")


def reporting_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router = APIRouter(tags=["Operate"])

    @router.get("/v1/status", openapi_extra=documented(Status))
    async def status() -> Response:
        """What is being served, and the last minute's latency against the budget."""
        release = engine.view.release
        index = release.index
        recall = {point.k: point.recall for point in index.efforts.get(index.kind, [])}
        return json_response(
            Status(
                release=release.id,
                created=release.manifest.created,
                device=engine.view.placement.search,
                placement=engine.view.placement,
                index=IndexStatus(index.kind, index.recall_target, recall),
                quality=release.about.quality,
                items=len(release.items),
                users=len(release.users),
                latency=telemetry.latency(engine.budget_ms),
            )
        )

    @router.get("/v1/sample", openapi_extra=documented(Sample))
    async def sample(count: Annotated[int, Query(ge=1, le=MAX_LIST)] = 10) -> Response:
        """Some users and items, to try requests with."""
        view = engine.view
        return json_response(Sample(_some(view.users.ids, count), _some(view.items.ids, count)))

    @router.get("/healthz")
    async def alive() -> dict[str, str]:
        """The process is running."""
        return {"status": "alive"}

    @router.get("/readyz")
    async def ready() -> dict[str, str]:
        """A release is loaded and warm. A worker takes no connection before that."""
        return {"status": "ready"}

    return router


def _some(ids: IdMap, count: int) -> list[str]:
    return ids.ids(random.sample(range(len(ids)), min(count, len(ids))))
