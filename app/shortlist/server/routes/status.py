"""The routes that report on a server."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from shortlist.api.insights import DEFAULT_DAYS, MAX_DAYS, Insights
from shortlist.api.reports import ExperimentReports, Status
from shortlist.api.schema import MAX_LIST, Sample
from shortlist.engine import Engine
from shortlist.server import metrics
from shortlist.server.bodies import json_response
from shortlist.server.metrics import Telemetry
from shortlist.server.routes.docs import documented


def reporting_routes(engine: Engine, telemetry: Telemetry) -> APIRouter:
    router = APIRouter(tags=["Operate"])
    reporting, counting = asyncio.Lock(), asyncio.Lock()

    async def read_status(seconds: int) -> Status:
        """On a thread, since adding up every worker's histograms takes milliseconds."""
        budget_ms = engine.view.config.defaults.budget_ms or engine.budget_ms
        return await asyncio.to_thread(lambda: engine.status(telemetry.latency(budget_ms, seconds)))

    @router.get("/v1/status", openapi_extra=documented(Status))
    async def status(seconds: Annotated[int, Query(ge=1, le=60)] = 60) -> Response:
        """What is being served, and the last minute's latency against the budget."""
        return json_response(await read_status(seconds))

    @router.get("/metrics", response_class=PlainTextResponse)
    async def prometheus() -> Response:
        """Counters and histograms over all workers, for Prometheus."""
        text = await asyncio.to_thread(metrics.render, telemetry.folder, await read_status(60))
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/v1/sample", openapi_extra=documented(Sample))
    async def sample(count: Annotated[int, Query(ge=1, le=MAX_LIST)] = 10) -> Response:
        """Some users and items, to try requests with."""
        return json_response(await asyncio.to_thread(engine.sample, count))

    @router.get("/v1/experiments", openapi_extra=documented(ExperimentReports))
    async def experiments() -> Response:
        """What each A/B test of shortlist.toml has shown so far."""
        async with reporting:  # It reads every exposure, so one runs at a time, off the loop.
            return json_response(await asyncio.to_thread(engine.experiments))

    @router.get("/v1/insights", openapi_extra=documented(Insights))
    async def insights(days: Annotated[int, Query(ge=1, le=MAX_DAYS)] = DEFAULT_DAYS) -> Response:
        """Each scenario's impressions, clicks, conversions and attributed value, by day."""
        async with counting:
            return json_response(await asyncio.to_thread(engine.insights, days))

    @router.get("/healthz")
    async def alive() -> dict[str, str]:
        """The process is running."""
        return {"status": "alive"}

    @router.get("/readyz")
    async def ready() -> dict[str, str]:
        """A release is loaded and warm. A worker takes no connection before that."""
        return {"status": "ready"}

    return router
