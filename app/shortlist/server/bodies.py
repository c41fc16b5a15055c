"""Request and response bodies: reading and decoding the first, and encoding the second."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qs

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope

from shortlist.api.errors import status_of
from shortlist.api.schema import (
    MAX_BODY_BYTES,
    MAX_LIST,
    Problem,
    Request,
    encode_json,
    invalid,
    parse,
)
from shortlist.server.tokens import INVALID_TOKEN
from shortlist_index.errors import InputError, UnavailableError

PROBLEM_JSON = "application/problem+json"
NO_STORE = (b"cache-control", b"no-store")

_ID_LISTS = ("history", "seed", "exclude")
_COMMA_LISTS = ("sources", "fields", "vector", "exclude_seen")
_OBJECTS = ("filter", "context")
_OTHER_CHARSET = re.compile(rb'charset\s*=\s*"?(?!utf-?8)([\w.:-]+)')
_MAX_VALUES = 20 * MAX_LIST
_MAX_BYTES_ARRIVING = 16 * MAX_BODY_BYTES
_bytes_arriving = 0
"""The total size of the bodies that this process is still receiving."""


async def read_body(scope: Scope, receive: Receive) -> bytes:
    """Read the whole body. Raises if it is too large, was dropped, or is not plain UTF-8."""
    headers = dict(scope["headers"])
    if (length := int(headers.get(b"content-length", 0))) > MAX_BODY_BYTES:
        raise _too_large()
    body = await _receive_all(receive)
    if not body and (length or headers.keys() >= {b"transfer-encoding", b"upgrade"}):
        raise HTTPException(
            400,
            "A body was announced, and none reached Shortlist. uvicorn drops the body of a request "
            "with an `Upgrade` header: set the client to HTTP/1.1, or run uvicorn with --http h11.",
            {"Connection": "close"},
        )
    check_encoding(headers, body)
    return body


def check_encoding(headers: Mapping[bytes, bytes], body: bytes) -> None:
    coding = headers.get(b"content-encoding", b"").decode("latin-1").lower()
    if body and coding not in ("", "identity"):
        detail = f"`Content-Encoding` is {coding:.80}. Send the body uncompressed, without it."
        raise HTTPException(415, detail, {"Accept-Encoding": "identity"})
    # Some clients name another charset by default, which changes nothing while the text is ASCII.
    if not body.isascii() and (
        found := _OTHER_CHARSET.search(headers.get(b"content-type", b"").lower())
    ):
        detail = f"`Content-Type` has the charset {found[1].decode():.80}. Send UTF-8, and say so."
        raise HTTPException(415, detail)


async def check_no_body(scope: Scope, receive: Receive) -> None:
    if (await read_body(scope, receive)).strip() not in (b"", b"{}"):
        raise InputError(f"A {scope['method']} takes no body. Remove it, or use POST to retrieve.")


def check_once(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"`{name:.80}` is given {count} times. Give it once.")


async def _receive_all(receive: Receive) -> bytes:
    global _bytes_arriving
    chunks, size = [], 0
    try:
        while True:
            message = await receive()
            if message["type"] == "http.disconnect":
                raise HTTPException(400, "The connection closed before the body ended.")
            chunks.append(chunk := message.get("body", b""))
            size, _bytes_arriving = size + len(chunk), _bytes_arriving + len(chunk)
            if size > MAX_BODY_BYTES:
                raise _too_large()
            if not message.get("more_body"):
                return b"".join(chunks)
            if _bytes_arriving > _MAX_BYTES_ARRIVING:
                raise UnavailableError("Too many large bodies are arriving. Try again shortly.")
    finally:
        _bytes_arriving -= size


def json_response(body: object) -> Response:
    return Response(encode_json(body), media_type="application/json")


def problem(error: Exception, request_id: str | None = None) -> Response:
    """The response for an error, as RFC 9457 problem details."""
    status, detail, headers = status_of(error), str(error), None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif status == 401:
        headers = INVALID_TOKEN
    elif status == 503:
        headers = {"Retry-After": "1"}
    elif status == 500:
        detail = "The server failed. Its log has the cause, by request_id."
    body = Problem(HTTPStatus(status).phrase, status, detail, request_id)
    response = Response(encode_json(body), status, headers, PROBLEM_JSON)
    response.raw_headers.append(NO_STORE)
    return response


def request_from_body(body: bytes, /, kind: type[Request] = Request) -> Request:
    # Decoded, millions of tiny values would take twenty times their size.
    if len(body) > _MAX_VALUES and sum(map(body.count, b",[{")) > _MAX_VALUES:
        raise InputError(f"The body is past the limit of {MAX_LIST:,} values in a list or filter.")
    request = parse(body or b"{}", kind)
    if request.filter is not None or kind is not Request:  # A page's rows may have filters.
        _check_keys(body, request)
    return request


def request_from_query(query_string: bytes, /) -> Request:
    """A list is a repeated parameter. Ids are opaque, so only the other lists split at commas."""
    try:
        parameters = parse_qs(
            query_string.decode(), True, errors="strict", max_num_fields=4 * MAX_LIST
        )
    except ValueError as error:
        raise InputError(f"The query string cannot be read: {error}.") from None
    fields = {name: _field(name, values) for name, values in parameters.items()}
    try:
        return msgspec.convert(fields, Request, strict=False)
    except msgspec.ValidationError as error:
        raise invalid(error, Request) from None


def _field(name: str, values: list[str]) -> Any:
    if name in _ID_LISTS:
        return values
    is_json = values[0].startswith(("{", "[")) or values[0] in ("true", "false")
    if name in _COMMA_LISTS and not is_json:
        return ",".join(values).split(",")
    if len(values) > 1:
        check_once([name] * len(values))
    if name not in (*_OBJECTS, *_COMMA_LISTS):
        return values[0]
    try:
        decoded = msgspec.json.decode(values[0])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"`{name}` must be JSON in a query string: {error}.") from None
    _check_keys(values[0].encode(), decoded)
    return decoded


def _check_keys(text: bytes, decoded: object) -> None:
    """Refuse a repeated JSON key, which would silently drop one of a filter's clauses.

    The slow second parse runs only if the decoded value has fewer colons than the text.
    """
    try:
        if text.count(b":") > encode_json(decoded).count(b":"):
            json.loads(text, object_pairs_hook=lambda pairs: check_once(key for key, _ in pairs))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"The JSON cannot be read: {error}.") from None


def _too_large() -> HTTPException:
    detail = f"The body is past the limit of {MAX_BODY_BYTES >> 20} MiB. Send it in parts."
    return HTTPException(413, detail, {"Connection": "close"})
