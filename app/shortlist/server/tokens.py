"""Browser tokens: JWTs that a backend signs, each of which stands for one user."""

import os
from functools import lru_cache
from time import time

import jwt
from starlette.exceptions import HTTPException

from shortlist_index.errors import InputError
from shortlist_index.limits import MAX_ID_BYTES

TOKEN_SECRET = "SHORTLIST_TOKEN_SECRET"
MIN_SECRET_BYTES = 32
TOKEN_USER = "shortlist.token_user"
"""The key of the ASGI scope that holds the user of the caller's token, or None."""
INVALID_TOKEN = {"WWW-Authenticate": 'Bearer error="invalid_token"'}

_REMEMBERED_TOKENS = 20_000
_YEAR_5000 = 1e11


def token_secret() -> bytes:
    """Empty if tokens are off. It is stripped, as the keys are."""
    secret = os.environ.get(TOKEN_SECRET, "").strip().encode()
    if 0 < len(secret) < MIN_SECRET_BYTES:
        raise InputError(
            f"{TOKEN_SECRET} has {len(secret)} bytes, and needs {MIN_SECRET_BYTES} or more so that "
            "nobody can guess it from a token. Make one with `openssl rand -hex 32`."
        )
    return secret


class TokenVerifier:
    """The check of tokens. PyJWT is slow beside a request, so good ones are remembered."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._claims = lru_cache(_REMEMBERED_TOKENS)(self._decode)

    def user_of(self, token: bytes) -> str:
        """Raises HTTPException if the token is bad, or has expired."""
        user, expiry = self._claims(token)
        if expiry <= time():
            raise _refusal("Signature has expired")
        return user

    def _decode(self, token: bytes) -> tuple[str, int]:
        try:
            claims = jwt.decode(
                token,
                self._secret,
                algorithms=["HS256"],
                # Many libraries add `iat`, and a backend's clock may be a second ahead of ours.
                options={"require": ["sub", "exp"], "verify_iat": False},
            )
        except jwt.PyJWTError as error:
            raise _refusal(ascii(str(error))[1:-1][:200]) from None
        user, expiry = claims["sub"], int(claims["exp"])
        if expiry > _YEAR_5000:
            raise _refusal("`exp` seems to be in milliseconds. Give it in seconds")
        if not _is_id(user):
            raise _refusal(f"`sub` must be a user's id, of 1 to {MAX_ID_BYTES} bytes")
        return user, expiry


def _is_id(text: str) -> bool:
    try:
        return 0 < len(text.encode()) <= MAX_ID_BYTES and "\0" not in text
    except UnicodeEncodeError:
        return False


def _refusal(cause: str) -> HTTPException:
    detail = f"The bearer is no key of this server, and no valid token: {cause}."
    return HTTPException(401, detail, INVALID_TOKEN)
