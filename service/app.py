"""The FastAPI application."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from api_schemas.jobs import JobRequest
from api_schemas.problems import Problem
from compiler.fingerprint import fingerprint
from service.context import Context
from service.problems import PROBLEM_RESPONSES, add_problem_handlers
from service.routes import blobs, jobs, status
from service.settings import ServiceSettings
from store.connection import Store


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """FastAPI's schema, with the models that the routes read or write by hand."""
        schema = super().openapi()
        _, by_hand = models_json_schema(
            [(JobRequest, "validation"), (Problem, "validation")], ref_template="#/components/schemas/{model}"
        )
        schema["components"]["schemas"] = by_hand["$defs"] | schema["components"]["schemas"]
        return schema


def create_app(store: Store, settings: ServiceSettings) -> FastAPI:
    app = _Api(
        title="Shardforge",
        summary="A compile service for sharded tensor programs",
        version=version("shardforge"),
        responses=PROBLEM_RESPONSES,
        redoc_url=None,
    )
    app.state.context = Context(store, settings, fingerprint())
    add_problem_handlers(app)
    for resource in (jobs, blobs, status):
        app.include_router(resource.router)
    return app
