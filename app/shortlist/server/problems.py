"""Every error leaves as RFC 9457 problem details, from here."""

from http import HTTPStatus

from starlette.exceptions import HTTPException
from starlette.responses import Response

from shortlist.api.schema import Problem, encode_json
from shortlist_index.errors import InputError, NotFoundError, UnavailableError

PROBLEM_JSON = "application/problem+json"
NO_STORE = (b"cache-control", b"no-store")


def problem(error: Exception, request_id: str | None = None) -> Response:
    status, detail, headers = 500, "The server failed. Its log has the cause, by request_id.", None
    if isinstance(error, HTTPException):
        status, detail, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, NotFoundError):
        status, detail = 404, str(error)
    elif isinstance(error, InputError):
        status, detail = 422, str(error)
    elif isinstance(error, UnavailableError):
        status, detail, headers = 503, str(error), {"Retry-After": "1"}
    body = Problem(HTTPStatus(status).phrase, status, detail, request_id)
    response = Response(encode_json(body), status, headers, PROBLEM_JSON)
    response.raw_headers.append(NO_STORE)
    return response
