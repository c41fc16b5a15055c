"""The FastAPI app, which joins the routes, the authenticator and the error responses."""

from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from shortlist.api.errors import OverloadError
from shortlist.api.request_ids import new_request_id
from shortlist.engine import Engine
from shortlist.server import logs
from shortlist.server.auth import Authenticator
from shortlist.server.bodies import NO_STORE, check_no_body, check_once, problem
from shortlist.server.cors import with_cors
from shortlist.server.metrics import Telemetry
from shortlist.server.origins import ALLOWED_ORIGINS, origins
from shortlist.server.routes import docs, retrieve
from shortlist.server.routes.audience import audience_routes
from shortlist.server.routes.console import console_routes
from shortlist.server.routes.status import reporting_routes
from shortlist.server.routes.writes import writing_routes
from shortlist.server.token_policy import TokenPolicy
from shortlist.server.tokens import TOKEN_USER
from shortlist_index.errors import InputError, ShortlistError


class App(FastAPI):
    """The HTTP API of one Engine, as an ASGI app."""

    def __init__(self, engine: Engine, shared_folder: Path, is_mounted: bool = False) -> None:
        """All the workers of one server are given the same `shared_folder`."""
        super().__init__(
            title="Shortlist",
            summary="Low-latency candidate retrieval",
            version=version("shortlist"),
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            dependencies=[Depends(_reject_unused_input)],
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers=dict.fromkeys(
                (HTTPException, ShortlistError, RequestValidationError), self._answer_error
            ),
        )
        self._metrics = Telemetry(shared_folder)
        self.authenticator = Authenticator(is_mounted)
        self.origins, policy = origins(ALLOWED_ORIGINS), TokenPolicy(engine)
        self._with_cors = with_cors(self._answer, self.origins)
        self.retriever = retrieve.Retriever(engine, self._metrics, policy)
        self.include_router(console_routes(engine, self._metrics))
        self.include_router(reporting_routes(engine, self._metrics))
        self.include_router(audience_routes(engine))
        self.include_router(writing_routes(engine, policy))
        self.include_router(docs.router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        return await self._with_cors(scope, receive, send)

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            scope[TOKEN_USER] = self.authenticator.check(path, scope)
            if path in retrieve.PATHS:
                return await self.retriever(scope, receive, send)
            return await super().__call__(scope, receive, partial(_send_uncached, send))
        except Exception as error:
            return await self.problem(error)(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Leave out Starlette's outermost layer, which would answer a fault in plain text."""
        return super().build_middleware_stack().app  # type: ignore[attr-defined]

    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or docs.complete(super().openapi())

    async def _answer_error(self, _: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = InputError(
                " ".join(f"`{fault['loc'][-1]}`: {fault['msg']}." for fault in error.errors())
            )
        return self.problem(error)

    def problem(self, error: Exception) -> Response:
        """The response for an error, which is also counted and logged."""
        request_id = new_request_id()
        response = problem(error, request_id)
        if not isinstance(error, OverloadError):  # That is counted where it is decided.
            self._metrics.count("refused" if response.status_code < 500 else "failed")
            logs.log_failure(request_id, response.status_code, error)
        return response


async def _reject_unused_input(request: Request) -> None:
    """Refuse an unknown query parameter, or a body on a GET or DELETE.

    This holds only under /v1/, since monitors and browsers add parameters to probes and pages.
    """
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    if not path.startswith("/v1/"):
        return
    if request.scope["query_string"]:
        known = [field.alias for field in request.scope["route"].dependant.query_params]
        given = [name for name, _ in request.query_params.multi_items()]
        for name in given:
            if name not in known:
                takes = ", ".join(f"`{option}`" for option in known) or "none"
                raise InputError(
                    f"The query parameter `{name:.80}` is unknown: this call takes {takes}. "
                    "Write a ? in an id as %3F."
                )
        check_once(given)
    if request.method in ("GET", "DELETE"):
        await check_no_body(request.scope, request.receive)


async def _send_uncached(send: Send, message: Message) -> None:
    """Add `Cache-Control: no-store`, unless the route has set that header itself."""
    if message["type"] == "http.response.start" and NO_STORE[0] not in dict(message["headers"]):
        message["headers"] = [*message["headers"], NO_STORE]
    await send(message)
