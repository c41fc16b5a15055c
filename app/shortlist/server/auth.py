"""Authentication by API key. A server with no key serves only programs on its own machine."""

import hmac
import ipaddress
import os
from base64 import b64decode
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.types import Scope

from shortlist.api import segment

READ_KEY, EVENTS_KEY, ADMIN_KEY = KEYS = tuple(
    f"SHORTLIST_{role}_KEY" for role in ("READ", "EVENTS", "ADMIN")
)

_SEGMENT = segment.PATH, segment.BATCH_PATH
_RETRIEVING = dict.fromkeys(("/v1/retrieve", "/v1/page"), READ_KEY)
_ALSO_ALLOWED = _RETRIEVING | dict.fromkeys(("/v1/events", *_SEGMENT), EVENTS_KEY)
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


class Authenticator:
    """The check of which callers may use which routes."""

    def __init__(self, is_mounted: bool = False) -> None:
        """A mounted app is as public as its backend, whatever a request's headers say."""
        self._keys, self._is_mounted = keys(), is_mounted

    def check(self, path: str, scope: Scope) -> None:
        """Raises HTTPException to refuse."""
        if path in _PROBES:
            return
        if self._keys:
            if not _is_static(path):
                self._check_key(path, dict(scope["headers"]).get(b"authorization", b""))
        elif not self._is_mounted:
            _check_local(scope["headers"])
        elif path not in _RETRIEVING:
            detail = f"With no key, a mounted app only retrieves. Set {ADMIN_KEY} in its backend."
            raise HTTPException(403, detail)

    def _check_key(self, path: str, authorization: bytes) -> None:
        scheme, _, given = authorization.partition(b" ")
        if path in _SEGMENT and scheme.lower() == b"basic":
            scheme, given = b"bearer", _write_key(given)
        held = [name for name, key in self._keys.items() if hmac.compare_digest(given.strip(), key)]
        needed = _ALSO_ALLOWED.get(path, ADMIN_KEY)
        if scheme.lower() != b"bearer" or not held:
            detail = f"Send the server's {needed} as `Authorization: Bearer KEY`."
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if needed not in held and ADMIN_KEY not in held:
            raise HTTPException(403, f"This call needs {needed}, and that key is {held[0]}.")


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


def _check_local(headers: list[tuple[bytes, bytes]]) -> None:
    """A web page, or a proxy, can bring outsiders to a loopback port. Their headers show it."""
    for name, value in headers:
        if name == b"host":
            foreign = not _is_local_url(b"//" + value)
        elif name == b"origin":
            foreign = value.partition(b"://")[2] != dict(headers).get(b"host")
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
