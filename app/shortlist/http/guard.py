"""Who may call. With no key, that is only a program on this machine."""

import hmac
import ipaddress
import os
from functools import lru_cache
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.types import Scope

ADMIN_KEY = "SHORTLIST_ADMIN_KEY"

_PROBES = frozenset({"/healthz", "/readyz"})
_STATIC = frozenset({"/docs", "/openapi.json"})
_FORWARDING = frozenset({b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip"})


class Guard:
    def __init__(self) -> None:
        self._admin_key = os.environ.get(ADMIN_KEY, "").encode()

    def check(self, path: str, scope: Scope) -> None:
        """Raises HTTPException to refuse."""
        if path in _PROBES:
            return
        if not self._admin_key:
            _check_local(scope["headers"])
        elif path not in _STATIC:
            scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not hmac.compare_digest(key, self._admin_key):
                detail = f"Send the server's {ADMIN_KEY} as `Authorization: Bearer KEY`."
                raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})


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
