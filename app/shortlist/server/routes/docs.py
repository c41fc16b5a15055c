"""The OpenAPI document, and /docs, which shows it in Swagger UI with no CDN."""

from collections import ChainMap
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

from shortlist.api import audience, insights, page, reports, schema, segment, writes
from shortlist.api.errors import OverloadError
from shortlist.server.bodies import PROBLEM_JSON

_REFERENCE = "#/components/schemas/{name}"
_BASES = msgspec.Struct, schema.Returned
_BODIES = [
    kind
    for kind in ChainMap(
        *map(vars, (audience, insights, reports, segment, writes, page, schema))
    ).values()
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct) and kind not in _BASES
]
_INTRODUCTION = (
    "The examples work against `shortlist demo`. If the server has a key, give it under "
    "**Authorize**. Ids are opaque strings, and times with no zone are UTC. An error is RFC 9457 "
    "problem details, whose `detail` names the cause and the fix."
)
_BEARER = "An API key. Retrieve, page and events also take a browser token."
_ANSWERS: dict[type, object] = {
    schema.Answer: schema.Answer(
        [schema.Item("sku-0114", 4.58, ("ann", "related"), {"title": "Trail running shoes"})],
        request_id="3289a6fe24482010.7",
        release="demo",
        flags=[],
        took_ms=0.3,
        budget_ms=20,
    ),
    writes.Accepted: writes.Accepted(1),
    writes.AcceptedEvents: writes.AcceptedEvents(1, 0),
    writes.ItemRecord: writes.ItemRecord("sku-new", {"price": 79.5}, has_vector=True),
    writes.UserRecord: writes.UserRecord(
        "u1", {}, ["Pacewick"], ["visitor-42"], [writes.PastEvent("sku-0001", "purchase", None)]
    ),
    schema.Sample: schema.Sample(["u17", "u4"], ["sku-0031", "sku-0208"]),
}
_PROBLEMS = {
    "4XX": schema.Problem("Unprocessable Entity", 422, "Expected `int` >= 1 - at `k`."),
    "503": schema.Problem("Service Unavailable", 503, str(OverloadError())),
}


def documented(answer: type, body: type | None = None, example: object = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that decodes and encodes for itself."""
    operation: dict[str, Any] = {
        "responses": {
            "200": {
                "description": "Done.",
                "content": _content(answer, example=_ANSWERS.get(answer)),
            },
            **{
                status: {
                    "description": description,
                    "content": _content(schema.Problem, PROBLEM_JSON, _PROBLEMS[status]),
                }
                for status, description in (("4XX", "Refused."), ("503", "Try again shortly."))
            },
        }
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _content(body, example=example)}
    return operation


def complete(document: dict[str, Any]) -> dict[str, Any]:
    """Add the schemas, the key, and the retrieve and page routes, which FastAPI never sees."""
    schemas = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)[1]
    _open_objects(schemas)
    bearer = {"key": {"type": "http", "scheme": "bearer", "description": _BEARER}}
    document["components"] = {"schemas": schemas, "securitySchemes": bearer}
    document["info"]["description"] = _INTRODUCTION
    document["security"] = [{"key": []}, {}]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own form, which is never sent.

    common = {
        "tags": ["Retrieve"],
        "summary": "Retrieve the best k items",
        "description": "Exactly min(k, eligible) distinct items, whatever the filter or the load.",
    }
    example = {"user": "u1", "k": 5, "fields": ["title"]}
    parameters = [
        _parameter(name, json_schema) | ({"example": example[name]} if name in example else {})
        for name, json_schema in schemas["Request"]["properties"].items()
    ]
    retrieve = {
        "post": common | documented(schema.Answer, schema.Request, example),
        "get": common | documented(schema.Answer) | {"parameters": parameters},
    }
    rows = [{"intent": "again"}, {"filter": {"in_stock": True}}, {"sources": ["fresh"]}]
    whole_page = common | documented(page.PageAnswer, page.PageRequest, example | {"rows": rows})
    whole_page["summary"] = "Retrieve the rows of a page, with no item in two of them"
    paths = {"/v1/retrieve": retrieve, "/v1/page": {"post": whole_page}}
    document["paths"] = paths | document["paths"]
    return document


def _open_objects(json_schema: object) -> None:
    """Say outright that a free-form object, such as a filter, takes any key.

    JSON Schema implies it, but generators of clients take such an object to be always empty.
    """
    if isinstance(json_schema, dict):
        if json_schema.get("type") == "object" and "properties" not in json_schema:
            json_schema.setdefault("additionalProperties", True)
        json_schema = [*json_schema.values()]
    for part in json_schema if isinstance(json_schema, list) else ():
        _open_objects(part)


def _content(kind: type, media_type: str = "application/json", example: object = None) -> Any:
    content: dict[str, Any] = {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}
    return {media_type: content | ({"example": msgspec.to_builtins(example)} if example else {})}


def _parameter(name: str, json_schema: dict[str, Any]) -> dict[str, Any]:
    parameter = {"name": name, "in": "query", "description": json_schema["description"]}
    if name in ("filter", "context", "exclude_seen"):
        return parameter | {"content": {"application/json": {"schema": json_schema}}}
    return parameter | {"schema": json_schema}


_FILES = files("fastapi_offline") / "static"
_CACHED = {"Cache-Control": "max-age=3600"}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def swagger_ui() -> Response:
    """Its links are relative, so they hold wherever the app is mounted."""
    return get_swagger_ui_html(
        openapi_url="openapi.json",
        title="Shortlist API",
        swagger_js_url="docs/swagger-ui-bundle.js",
        swagger_css_url="docs/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None, "tryItOutEnabled": True},
    )


@router.get("/docs/swagger-ui-bundle.js")
async def script() -> Response:
    return FileResponse(str(_FILES / "swagger-ui-bundle.js"), headers=_CACHED)


@router.get("/docs/swagger-ui.css")
async def styles() -> Response:
    return FileResponse(str(_FILES / "swagger-ui.css"), headers=_CACHED)
