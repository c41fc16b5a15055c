"""Authentication by API key or browser token. A server with neither serves only its own machine."""

import hmac
import ipaddress
import os
from base64 import b64decode
from collections.abc import Sequence
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.types import Scope

from shortlist.api import segment
from shortlist.server.origins import ALLOWED_ORIGINS, origins
from shortlist.server.tokens import TokenVerifier, token_secret

READ_KEY, EVENTS_KEY, ADMIN_KEY = KEYS = tuple(
    f"SHORTLIST_{role}_KEY" for role in ("READ", "EVENTS", "ADMIN")
)

_SEGMENT = segment.PATH, segment.BATCH_PATH
_RETRIEVING = dict.fromkeys(("/v1/retrieve", "/v1/page"), READ_KEY)
_ALSO_ALLOWED = _RETRIEVING | dict.fromkeys(("/v1/events", *_SEGMENT), EVENTS_KEY)
_FOR_BROWSERS = frozenset({*_RETRIEVING, "/v1/events"})
_PROBES = frozenset({"/healthz", "/readyz"})
_STATIC = frozenset(
    {"/docs", "/docs/swagger-ui.css", "/docs/swagger-ui-bundle.js", "/openapi.json"}
)
"""Files that need no key: they are the same on every server, and a browser cannot send one."""
_FORWARDING = frozenset(
    b"forwarded via x-forwarded-for x-forwarded-host x-forwarded-proto x-real-ip".split()
)


def keys() -> dict[str, bytes]:
    """The keys that are set, stripped, since a secret read from a file often ends in a newline."""
    return {name: key for name in KEYS if (key := os.environ.get(name, "").strip().encode())}


def needs_bearer() -> bool:
    return bool(token_secret() or keys())


class Authenticator:
    """The check of which callers may use which routes."""

    def __init__(self, is_mounted: bool = False) -> None:
        """A mounted app is as public as its backend, whatever a request's headers say."""
        self._keys, self._is_mounted = keys(), is_mounted
        self._tokens = TokenVerifier(secret) if (secret := token_secret()) else None
        self._origins = [origin.encode() for origin in origins(ALLOWED_ORIGINS)]

    def check(self, path: str, scope: Scope) -> str | None:
        """Returns the user of the caller's token, if it has one. Raises HTTPException to refuse."""
        if path in _PROBES:
            return None
        if self._keys or self._tokens:
            if not _is_static(path):
                return self._check_bearer(path, dict(scope["headers"]).get(b"authorization", b""))
        elif not self._is_mounted:
            _check_local(scope["headers"], self._origins if path in _FOR_BROWSERS else ())
        elif path not in _RETRIEVING:
            detail = f"With no key, a mounted app only retrieves. Set {ADMIN_KEY} in its backend."
            raise HTTPException(403, detail)
        return None

    def _check_bearer(self, path: str, authorization: bytes) -> str | None:
        scheme, _, given = authorization.partition(b" ")
        if path in _SEGMENT and scheme.lower() == b"basic":
            scheme, given = b"bearer", _write_key(given)
        given = given.strip()
        held = [name for name, key in self._keys.items() if hmac.compare_digest(given, key)]
        needed = _ALSO_ALLOWED.get(path, ADMIN_KEY)
        if scheme.lower() != b"bearer" or not (held or self._tokens):
            either = "a token or " if self._tokens and path in _FOR_BROWSERS else ""
            detail = f"Send {either}the server's {needed} as `Authorization: Bearer KEY`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if self._tokens and not held:
            user = self._tokens.user_of(given)
            if path not in _FOR_BROWSERS:
                raise HTTPException(403, f"This call needs {needed}, and not a browser's token.")
            return user
        if needed not in held and ADMIN_KEY not in held:
            raise HTTPException(403, f"This call needs {needed}, and that key is {held[0]}.")
        return None


def _write_key(credentials: bytes) -> bytes:
    """Segment's libraries send their key as a user name, with no password."""
    try:
        return b64decode(credentials).rpartition(b":")[0]
    except ValueError:
        return b""


def _is_static(path: str) -> bool:
    return path in _STATIC or path == "/" or path.startswith("/console/")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _check_local(headers: list[tuple[bytes, bytes]], allowed_origins: Sequence[bytes]) -> None:
    """A web page, or a proxy, can bring outsiders to a loopback port. Their headers show it."""
    for name, value in headers:
        if name == b"host":
            foreign = not _is_local_url(b"//" + value)
        elif name == b"origin":
            is_own = value.partition(b"://")[2] == dict(headers).get(b"host")
            foreign = not (is_own or value in allowed_origins)
        else:
            foreign = name in _FORWARDING
        if foreign:
            raise HTTPException(
                403,
                f"The `{name.decode()}` header shows a caller from elsewhere, and with no key "
                f"only local ones are served. Set {ADMIN_KEY} on the server.",
            )


@lru_cache(16)
def _is_local_url(url: bytes) -> bool:
    try:
        return is_loopback(urlsplit(url.decode()).hostname or "")
    except ValueError:
        return False
