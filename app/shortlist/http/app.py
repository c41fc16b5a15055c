"""The FastAPI app."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from shortlist.engine import Engine
from shortlist.http import openapi, retrieve
from shortlist.http.batcher import Batcher
from shortlist.http.guard import Guard
from shortlist.http.problems import problem
from shortlist.http.routes import reporting_routes
from shortlist.http.telemetry import Telemetry
from shortlist.http.writes import writing_routes
from shortlist_index.errors import InputError, ShortlistError


class App(FastAPI):
    def __init__(self, engine: Engine, shared_folder: Path) -> None:
        """All the workers of one server are given the same `shared_folder`."""
        super().__init__(
            title="Shortlist",
            summary="Low-latency candidate retrieval",
            version=version("shortlist"),
            redoc_url=None,
            exception_handlers=dict.fromkeys(
                (HTTPException, ShortlistError, RequestValidationError, Exception), _answer_error
            ),
        )
        telemetry = Telemetry(shared_folder)
        self._guard = Guard()
        self._batcher = Batcher(engine, telemetry)
        self.include_router(reporting_routes(engine, telemetry))
        self.include_router(writing_routes(engine))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            try:
                self._guard.check(path, scope)
                if path == retrieve.PATH:
                    return await retrieve.retrieve(self._batcher, scope, receive, send)
            except Exception as error:
                response = problem(error)
                await response(scope, receive, send)
                if response.status_code == 500:
                    raise  # For the server to log.
                return None
        return await super().__call__(scope, receive, send)

    def openapi(self) -> dict[str, Any]:
        return self.openapi_schema or openapi.complete(super().openapi())


async def _answer_error(_: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        error = InputError(" ".join(f"`{it['loc'][-1]}`: {it['msg']}." for it in error.errors()))
    return problem(error)
