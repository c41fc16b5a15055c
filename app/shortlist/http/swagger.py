"""/docs: Swagger UI, from files of our own, so that it works offline and tells no CDN."""

from importlib.resources import files

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse

_FILES = files("fastapi_offline") / "static"
_CACHED = {"Cache-Control": "max-age=3600"}

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def page() -> Response:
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
