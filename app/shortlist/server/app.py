"""The FastAPI app."""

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
from shortlist.server.bodies import check_no_body, check_once
from shortlist.server.metrics import Telemetry
from shortlist.server.problems import NO_STORE, problem
from shortlist.server.routes import docs, retrieve
from shortlist.server.routes.console import console_routes
from shortlist.server.routes.status import reporting_routes
from shortlist.server.routes.writes import writing_routes
from shortlist_index.errors import InputError, ShortlistError


class App(FastAPI):
    def __init__(self, engine: Engine, shared_folder: Path, is_mounted: bool = False) -> None:
        """All the workers of one server are given the same `shared_folder`."""
        super().__init__(
            title="Shortlist",
            summary="Low-latency candidate retrieval",
            version=version("shortlist"),
            docs_url=None,
            redoc_url=None,
            redirect_slashes=False,
            dependencies=[Depends(_refuse_what_would_be_ignored)],
            telemetry={"tracing": False, "metrics": False, "logs": False},
            exception_handlers=dict.fromkeys(
                (HTTPException, ShortlistError, RequestValidationError), self._answer_error
            ),
        )
        self._measures = Telemetry(shared_folder)
        self.guard = Authenticator(is_mounted)
        self.retriever = retrieve.Retriever(engine, self._measures)
        self.include_router(console_routes(engine, self._measures))
        self.include_router(reporting_routes(engine, self._measures))
        self.include_router(writing_routes(engine))
        self.include_router(docs.router)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await super().__call__(scope, receive, send)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            self.guard.check(path, scope)
            if path == retrieve.PATH:
                return await self.retriever(scope, receive, send)
            return await super().__call__(scope, receive, partial(_send_uncached, send))
        except Exception as error:
            return await self.problem(error)(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Without the outermost layer, which would answer a fault in plain text."""
        return super().build_middleware_stack().app  # type: ignore[attr-defined]

    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or docs.complete(super().openapi())

    async def _answer_error(self, _: Request, error: Exception) -> Response:
        if isinstance(error, RequestValidationError):
            error = InputError(
                " ".join(f"`{it['loc'][-1]}`: {it['msg']}." for it in error.errors())
            )
        return self.problem(error)

    def problem(self, error: Exception) -> Response:
        request_id = new_request_id()
        response = problem(error, request_id)
        if not isinstance(error, OverloadError):  # That is counted where it is decided.
            self._measures.count("refused" if response.status_code < 500 else "failed")
            logs.log_failure(request_id, response.status_code, error)
        return response


async def _refuse_what_would_be_ignored(request: Request) -> None:
    """Probes and pages may bear any parameter, as monitors and browsers add their own."""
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
    """An answer is personal or short-lived, unless its route says how it may be cached."""
    if message["type"] == "http.response.start" and NO_STORE[0] not in dict(message["headers"]):
        message["headers"] = [*message["headers"], NO_STORE]
    await send(message)
