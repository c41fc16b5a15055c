"""Error responses, in the form of RFC 9457 problem details."""

from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.responses import Response

from shortlist.api.errors import status_of
from shortlist.api.schema import Problem, encode_json

PROBLEM_JSON = "application/problem+json"
NO_STORE = (b"cache-control", b"no-store")


def problem(error: Exception, request_id: str | None = None) -> Response:
    status, detail, headers = status_of(error), str(error), None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif status == 503:
        headers = {"Retry-After": "1"}
    elif status == 500:
        detail = "The server failed. Its log has the cause, by request_id."
    body = Problem(HTTPStatus(status).phrase, status, detail, request_id)
    response = Response(encode_json(body), status, headers, PROBLEM_JSON)
    response.raw_headers.append(NO_STORE)
    return response
