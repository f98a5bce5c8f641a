"""What a browser shows. Anyone may load these, so they hold nothing about any job."""

from fastapi import APIRouter, FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles

router = APIRouter(tags=["pages"])

_SWAGGER_FILES = "/docs/files"
# In a frame, another origin's page could lead a user to click what submits or cancels a job.
_NO_FRAMES = {"Content-Security-Policy": "frame-ancestors 'none'"}


def mount_files(app: FastAPI) -> None:
    app.mount(_SWAGGER_FILES, StaticFiles(packages=[("fastapi_offline", "static")]))


@router.get("/", status_code=307, response_class=RedirectResponse, response_description="Leads to `/docs`")
async def home() -> RedirectResponse:
    return RedirectResponse("/docs")


@router.get("/docs", response_class=HTMLResponse, response_description="The page")
async def show_docs() -> HTMLResponse:
    """This schema in Swagger UI, which loads nothing from elsewhere."""
    page = get_swagger_ui_html(
        openapi_url="/openapi.json",
        title="Shardforge API",
        swagger_js_url=f"{_SWAGGER_FILES}/swagger-ui-bundle.js",
        swagger_css_url=f"{_SWAGGER_FILES}/swagger-ui.css",
        swagger_favicon_url="data:,",
        swagger_ui_parameters={"validatorUrl": None},
    )
    page.headers.update(_NO_FRAMES)
    return page
