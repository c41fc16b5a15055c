"""/v1/retrieve, as a plain ASGI handler: FastAPI's routing would take longer than the search."""

from time import perf_counter

from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from shortlist.engine import Job
from shortlist.http.batcher import Batcher
from shortlist.http.bodies import read_body, request_from_query
from shortlist.schema import Request, parse
from shortlist_index.errors import InputError

PATH = "/v1/retrieve"
_JSON = (b"content-type", b"application/json")


async def retrieve(batcher: Batcher, scope: Scope, receive: Receive, send: Send) -> None:
    arrived = perf_counter()
    if scope["method"] == "POST":
        if scope["query_string"]:
            raise InputError("A POST takes its fields in the body, not in the query string.")
        request = parse(await read_body(scope, receive) or b"{}", Request)
    elif scope["method"] == "GET":
        request = request_from_query(scope["query_string"])
    else:
        raise HTTPException(405, "Use POST or GET.", {"Allow": "GET, POST"})
    body = await batcher.submit(Job(request, arrived))
    headers = [_JSON, (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": body})
