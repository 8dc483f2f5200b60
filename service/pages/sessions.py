"""Signing a browser in: its cookie holds a token, which is checked on every request."""

import re
from http import HTTPStatus

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from meshplan.schemas.errors import InputError
from meshplan.service.api.access import SIGN_IN_PATH, TOKEN_COOKIE, check_own_page
from meshplan.service.api.state import Service
from meshplan.service.pages import forms
from meshplan.service.pages.views import page

LONGEST_FORM_BYTES = 8192
_OWN_PAGE = re.compile(r"/(ui|v1)/[\w/?=&-]*", re.ASCII)

router = APIRouter(include_in_schema=False)


@router.get(SIGN_IN_PATH)
def sign_in_page(request: Request, next: str = "/") -> Response:
    return page(request, "sign_in.html", next=next)


@router.post(SIGN_IN_PATH)
async def sign_in(request: Request, service: Service) -> Response:
    check_own_page(request.method, request.headers)
    size_bytes = int(request.headers.get("content-length", 0))
    if not 0 < size_bytes <= LONGEST_FORM_BYTES or "transfer-encoding" in request.headers:
        raise InputError("This is not the form for signing in. Load that page again.")
    async with request.form(max_files=0) as form:
        token, then = forms.text(form, "token"), forms.text(form, "next")
    if await service.access.project_of(token) is None:
        error = "The token is unknown or revoked."
        return page(request, "sign_in.html", HTTPStatus.UNAUTHORIZED, next=then, error=error)
    reply = RedirectResponse(then if _OWN_PAGE.fullmatch(then) else "/", HTTPStatus.SEE_OTHER)
    is_secure = request.headers["origin"].startswith("https:")
    reply.set_cookie(TOKEN_COOKIE, token, secure=is_secure, httponly=True, samesite="lax")
    return reply


@router.post("/ui/sign-out")
def sign_out() -> Response:
    reply = RedirectResponse(SIGN_IN_PATH, HTTPStatus.SEE_OTHER)
    reply.delete_cookie(TOKEN_COOKIE)
    return reply
