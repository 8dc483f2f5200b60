"""Turns each kind of error into its reply, a problem document, or for a browser a page."""

import logging
from http import HTTPStatus
from urllib.parse import urlencode

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import Problem
from meshplan.service.api.access import SIGN_IN_PATH, is_page
from meshplan.service.db.connections import FAILURES, cause_of, is_damage, is_disk_failure
from meshplan.service.pages.views import page
from meshplan.service.problems import DAMAGE, DISK_FAILURE, ProblemError

PROBLEM_JSON = "application/problem+json"

log = logging.getLogger("meshplan.api")


async def error_reply(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        detail = f"There is no {request.method} {request.scope['path']}. The routes are at /docs."
        status = HTTPStatus(error.status_code)
        body = Problem(type="about:blank", title=status.phrase, status=status, detail=detail)
        headers = error.headers
    else:
        known = _as_problem_error(error)
        body, headers = known.problem, known.headers
    if is_page(request.scope["path"]) or request.headers.get("sec-fetch-dest") == "document":
        return _error_page(request, body)
    return Response(body.model_dump_json(), body.status, headers, media_type=PROBLEM_JSON)


def _error_page(request: Request, body: Problem) -> Response:
    if body.status == HTTPStatus.UNAUTHORIZED:
        query = request.scope["query_string"].decode("latin-1")
        wanted = f"{request.scope['path']}?{query}".rstrip("?") if request.method == "GET" else "/"
        return RedirectResponse(
            f"{SIGN_IN_PATH}?{urlencode({'next': wanted})}", HTTPStatus.SEE_OTHER
        )
    return page(request, "error.html", body.status, heading=body.title, error=body.detail)


def _as_problem_error(error: Exception) -> ProblemError:
    match error:
        case ProblemError():
            return error
        case InputError():
            return ProblemError("bad-input", str(error))
        case RequestValidationError():
            causes = (f"{cause['loc'][-1]}: {cause['msg']}" for cause in error.errors())
            return ProblemError("bad-input", f"Bad parameter {'; '.join(causes)}.")
        case ClientDisconnect():
            return ProblemError("bad-input", "The body ended early. Send it again.")
    if is_disk_failure(error):
        log.error("The disk failed: %s.", cause_of(error))
        return ProblemError("unavailable", DISK_FAILURE, retry_after_s=30)
    if is_damage(error):
        log.error("The database is damaged: %s.", cause_of(error))
        return ProblemError("unavailable", DAMAGE, retry_after_s=30)
    if isinstance(error, FAILURES):
        log.error("The database failed: %s.", cause_of(error))
        return ProblemError("unavailable", "The database does not answer. Try again.", 1)
    log.error("The request met a bug.", exc_info=error)
    return ProblemError("internal", "The service failed; its log has the cause.")
