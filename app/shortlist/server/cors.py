"""CORS, which lets the pages of the allowed origins call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

_EXPOSED = "Retry-After"
_PREFLIGHT_SECONDS = 7200
"""The longest that Chromium remembers one."""


def with_cors(app: ASGIApp, origins: list[str]) -> ASGIApp:
    if not origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=origins,
        allow_methods=["GET", "POST"],
        allow_headers=["Authorization", "Idempotency-Key"],
        expose_headers=[_EXPOSED],
        max_age=_PREFLIGHT_SECONDS,
    )


def header_lines(origins: list[str]) -> dict[bytes, bytes]:
    """For the fast path: by a request's `Origin` header, the lines that `with_cors` would add."""
    lines = "access-control-allow-origin: {}\r\naccess-control-expose-headers: {}\r\n"
    lines += "vary: Origin\r\n"
    return {origin.encode(): lines.format(origin, _EXPOSED).encode() for origin in origins}
