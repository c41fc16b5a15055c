"""The OpenAPI document, with msgspec's schemas where FastAPI would use pydantic's."""

from typing import Any

import msgspec

from shortlist import schema
from shortlist.http.problems import PROBLEM_JSON

_REFERENCE = "#/components/schemas/{name}"
_BODIES = [
    it
    for it in vars(schema).values()
    if isinstance(it, type) and issubclass(it, msgspec.Struct) and it is not msgspec.Struct
]


def documented(answer: type, body: type | None = None, example: object = None) -> dict[str, Any]:
    """The `openapi_extra` of a route that decodes and encodes for itself."""
    operation: dict[str, Any] = {
        "responses": {
            "200": {"description": "Done.", "content": _content(answer)},
            **{
                status: {"description": meaning, "content": _content(schema.Problem, PROBLEM_JSON)}
                for status, meaning in (("4XX", "Refused."), ("503", "Try again shortly."))
            },
        }
    }
    if body:
        operation["requestBody"] = {"required": True, "content": _content(body, example=example)}
    return operation


def complete(document: dict[str, Any]) -> dict[str, Any]:
    """Add the schemas, the key, and the retrieve route, which FastAPI never sees."""
    schemas = msgspec.json.schema_components(_BODIES, ref_template=_REFERENCE)[1]
    bearer = {"key": {"type": "http", "scheme": "bearer"}}
    document["components"] = {"schemas": schemas, "securitySchemes": bearer}
    document["security"] = [{"key": []}, {}]
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)  # FastAPI's own form, which is never sent.

    common = {"tags": ["Retrieve"], "summary": "Retrieve the best k items"}
    example = {"user": "u1", "k": 5, "fields": ["title"]}
    parameters = [_parameter(*it) for it in schemas["Request"]["properties"].items()]
    retrieve = {
        "post": common | documented(schema.Answer, schema.Request, example),
        "get": common | documented(schema.Answer) | {"parameters": parameters},
    }
    document["paths"] = {"/v1/retrieve": retrieve} | document["paths"]
    return document


def _content(kind: type, media_type: str = "application/json", example: object = None) -> Any:
    content: dict[str, Any] = {"schema": {"$ref": _REFERENCE.format(name=kind.__name__)}}
    return {media_type: content | ({"example": example} if example else {})}


def _parameter(name: str, form: dict[str, Any]) -> dict[str, Any]:
    parameter = {"name": name, "in": "query", "description": form["description"]}
    if name in ("filter", "context", "exclude_seen"):
        return parameter | {"content": {"application/json": {"schema": form}}}
    return parameter | {"schema": form}
