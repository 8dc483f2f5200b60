"""The FastAPI application: its routes, its errors and its OpenAPI document."""

import contextlib
import logging
from collections.abc import AsyncIterator, Mapping
from http import HTTPStatus
from typing import Any

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import JobRequest, Problem
from meshplan.service.pool import worker_pool
from meshplan.service.problems import ProblemError, problem
from meshplan.service.routes import graphs, jobs, operations, plans
from meshplan.service.routes.context import Parts
from meshplan.service.settings import Settings

PROBLEM_JSON = "application/problem+json"
SCHEMAS = "#/components/schemas/"

log = logging.getLogger("meshplan.api")


class _Api(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Adds the schemas that FastAPI cannot see, because routes read their own bodies."""
        if self.openapi_schema is None:
            _, extra = models_json_schema(
                [(JobRequest, "validation"), (Problem, "validation")],
                ref_template=SCHEMAS + "{model}",
            )
            components = super().openapi()["components"]
            components["schemas"] = extra["$defs"] | components["schemas"]
        return super().openapi()


def create_app(settings: Settings) -> FastAPI:
    """The API on a migrated database. Its workers run for as long as it does."""

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.parts = parts = Parts(settings)
        with worker_pool(settings):
            yield
        parts.engine.dispose()

    error = {
        "description": "A problem document (RFC 9457).",
        "content": {PROBLEM_JSON: {"schema": {"$ref": SCHEMAS + "Problem"}}},
    }
    app = _Api(
        title="meshplan",
        summary="Plans sharding, recomputation and buffer reuse for a training step.",
        version=operations.HEALTHY.version,
        lifespan=lifespan,
        responses={"4XX": error, "5XX": error},
        generate_unique_id_function=lambda route: route.name,
        separate_input_output_schemas=False,
        redoc_url=None,
    )
    for routes in (graphs, jobs, plans, operations):
        app.include_router(routes.router)
    app.add_route("/", lambda _: RedirectResponse("docs"), include_in_schema=False)
    expected = (ProblemError, InputError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*expected, sa.exc.DBAPIError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    match error:
        case ProblemError():
            body = error.problem
        case InputError():
            body = problem("bad-input", str(error))
        case RequestValidationError():
            causes = (f"{cause['loc'][-1]}: {cause['msg']}" for cause in error.errors())
            body = problem("bad-input", f"Bad parameter {'; '.join(causes)}.")
        case ClientDisconnect():
            body = problem("bad-input", "The body ended early. Send it again.")
        case HTTPException():
            detail = f"There is no {request.method} {request.url.path}. The routes are at /docs."
            status = HTTPStatus(error.status_code)
            body = Problem(type="about:blank", title=status.phrase, status=status, detail=detail)
            headers = error.headers
        case sa.exc.DBAPIError():
            log.error("The database failed: %s", error.orig)
            body = problem("unavailable", f"The database failed: {error.orig}. Try again later.")
            headers = {"Retry-After": "1"}
        case _:
            body = problem("internal", "The service failed; its log has the cause.")
    return Response(body.model_dump_json(), body.status, headers, media_type=PROBLEM_JSON)
