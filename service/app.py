"""The FastAPI application: its routes and its OpenAPI document."""

from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.job import JobRequest, Problem
from meshplan.schemas.studies import FrontierRequest, LongestRequest, SetupRequest
from meshplan.service.api.routes import captures, graphs, jobs, operations, plans, studies
from meshplan.service.api.state import AppState
from meshplan.service.gate import GUARDED_PREFIX, Gate
from meshplan.service.pages import asking, questions, reference, sessions
from meshplan.service.pages import jobs as job_pages
from meshplan.service.pages import plans as plan_pages
from meshplan.service.pages.answering import Answering
from meshplan.service.replies import PROBLEM_JSON, error_reply

SCHEMAS = "#/components/schemas/"


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds what FastAPI cannot see: routes read their own bodies, and the gate the token."""
        if self.openapi_schema is None:
            _, extra = models_json_schema(
                [
                    (model, "validation")
                    for model in (
                        JobRequest,
                        SetupRequest,
                        LongestRequest,
                        FrontierRequest,
                        CaptureRequest,
                        Problem,
                    )
                ],
                ref_template=SCHEMAS + "{model}",
            )
            document = super().openapi()
            components = document["components"]
            components["schemas"] = extra["$defs"] | components["schemas"]
            components["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
            for path, methods in document["paths"].items():
                for operation in methods.values() if path.startswith(GUARDED_PREFIX) else ():
                    operation["security"] = [{"token": []}, {}]
        return super().openapi()


def create_app(service: AppState) -> FastAPI:
    error = {
        "description": "A problem document (RFC 9457).",
        "content": {PROBLEM_JSON: {"schema": {"$ref": SCHEMAS + "Problem"}}},
    }
    app = _Api(
        title="meshplan",
        summary="Plans sharding, recomputation and buffer reuse for a training step.",
        version=operations.HEALTHY.version,
        responses={"4XX": error, "5XX": error},
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        docs_url=None,  # FastAPI's own pages load their scripts from other hosts.
        redoc_url=None,
    )
    app.state.service, app.state.answering = service, Answering(service)
    pages = (asking, questions, job_pages, plan_pages, reference, sessions)
    for routes in (jobs, graphs, captures, plans, studies, operations, *pages):
        app.include_router(routes.router)
    for kind in (RequestValidationError, HTTPException):  # FastAPI would answer these itself.
        app.add_exception_handler(kind, error_reply)
    app.add_middleware(Gate, service=service)
    return app
