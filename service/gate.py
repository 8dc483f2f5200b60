"""What every request passes: it gets an id and a project, and is logged and counted."""

import logging
import re
import secrets
import time

from fastapi import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from meshplan.schemas.errors import InputError
from meshplan.service import logs
from meshplan.service.api.access import SIGN_IN_PATH, TOKEN_COOKIE, is_page
from meshplan.service.api.state import AppState
from meshplan.service.replies import error_reply

GUARDED_PREFIX = "/v1/"
LONGEST_LOGGED_PATH = 200
_REQUEST_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)

log = logging.getLogger("meshplan.api")


class Gate:
    """ASGI middleware. Guarding by path means that a new route cannot forget its check."""

    def __init__(self, app: ASGIApp, service: AppState) -> None:
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request, began, status = Request(scope), time.perf_counter(), 0
        request_id = request.headers.get("x-request-id", "")
        if not _REQUEST_ID.fullmatch(request_id):
            request_id = secrets.token_hex(8)

        async def send_with_id(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        path = scope["path"]
        is_guarded = path.startswith(GUARDED_PREFIX) or (is_page(path) and path != SIGN_IN_PATH)
        with logs.context(request_id=request_id):
            try:
                if is_guarded:
                    await self._admit(request)
                await self._app(scope, receive, send_with_id)
            except Exception as error:
                if status:
                    raise
                await (await error_reply(request, error))(scope, receive, send_with_id)
            if is_guarded:
                self._record(scope, status, time.perf_counter() - began)

    async def _admit(self, request: Request) -> None:
        cookie = request.cookies.get(TOKEN_COOKIE)
        project = await self._service.access.project(request.method, request.headers, cookie)
        request.state.project = project
        logs.note(project=project)
        # PostgreSQL's text cannot hold one, so it would fail the query that it reached.
        if "\0" in request.scope["path"] or b"%00" in request.scope["query_string"]:
            raise InputError("The URL has a NUL character. Remove it.")

    def _record(self, scope: Scope, status: int, elapsed_s: float) -> None:
        operation = getattr(scope.get("route"), "name", "none")
        self._service.metrics.requests.labels(operation, status).observe(elapsed_s)
        figures = {"status": status, "elapsed_s": round(elapsed_s, 4)}
        log.info("%s %s", scope["method"], scope["path"][:LONGEST_LOGGED_PATH], extra=figures)
