"""Reading what a caller sent, and writing JSON back."""

from typing import Any
from urllib.parse import parse_qs

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope

from shortlist.schema import MAX_BODY_BYTES, MAX_LIST, Request, encode_json, invalid, parse
from shortlist_index.errors import InputError, UnavailableError

_ID_LISTS = ("history", "seed", "exclude")
_COMMA_LISTS = ("sources", "fields", "vector", "exclude_seen")
_OBJECTS = ("filter", "context")
_MOST_VALUES = 20 * MAX_LIST
_MOST_BYTES_ARRIVING = 16 * MAX_BODY_BYTES
_bytes_arriving = 0
"""Of all the unfinished bodies in this process."""


async def read_body(scope: Scope, receive: Receive) -> bytes:
    global _bytes_arriving
    for name, value in scope["headers"]:
        if name == b"content-length" and int(value) > MAX_BODY_BYTES:
            raise _too_large()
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
            if _bytes_arriving > _MOST_BYTES_ARRIVING:
                raise UnavailableError("Too many large bodies are arriving. Try again shortly.")
    finally:
        _bytes_arriving -= size


def json_response(body: object) -> Response:
    return Response(encode_json(body), media_type="application/json")


def request_from_body(body: bytes, /) -> Request:
    # Decoded, millions of tiny values would take twenty times their size.
    if len(body) > _MOST_VALUES and sum(map(body.count, b",[{")) > _MOST_VALUES:
        raise InputError(f"The body is past the limit of {MAX_LIST:,} values in a list or filter.")
    return parse(body or b"{}", Request)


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
        raise InputError(f"`{name}` is given {len(values)} times. Give it once.")
    if name not in (*_OBJECTS, *_COMMA_LISTS):
        return values[0]
    try:
        return msgspec.json.decode(values[0])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"`{name}` must be JSON in a query string: {error}.") from None


def _too_large() -> HTTPException:
    detail = f"The body is past the limit of {MAX_BODY_BYTES >> 20} MiB. Send it in parts."
    return HTTPException(413, detail, {"Connection": "close"})
