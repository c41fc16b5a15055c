"""The routes that report on a server."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from shortlist.engine import Engine
from shortlist.http.openapi import documented
from shortlist.http.telemetry import Telemetry
from shortlist.schema import MAX_LIST, Sample, Status, encode_json


def json_response(body: object) -> Response:
    return Response(encode_json(body), media_type="application/json")


def reporting_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router = APIRouter(tags=["Operate"])

    @router.get("/v1/status", openapi_extra=documented(Status))
    async def status() -> Response:
        """What is being served, and the last minute's latency against the budget."""
        return json_response(engine.status(telemetry.latency(engine.budget_ms)))

    @router.get("/v1/sample", openapi_extra=documented(Sample))
    async def sample(count: Annotated[int, Query(ge=1, le=MAX_LIST)] = 10) -> Response:
        """Some users and items, to try requests with."""
        return json_response(engine.sample(count))

    @router.get("/healthz")
    async def alive() -> dict[str, str]:
        """The process is running."""
        return {"status": "alive"}

    @router.get("/readyz")
    async def ready() -> dict[str, str]:
        """A release is loaded and warm. A worker takes no connection before that."""
        return {"status": "ready"}

    return router
