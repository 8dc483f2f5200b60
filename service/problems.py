"""The kinds of error that the service reports. Their names are part of the API."""

from http import HTTPStatus
from typing import Literal

from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.job import Problem

Kind = Literal["bad-input", "not-found", "too-large", "solver-failed", "unavailable", "internal"]

_KINDS: dict[Kind, tuple[HTTPStatus, str]] = {
    "bad-input": (HTTPStatus.UNPROCESSABLE_ENTITY, "Bad input"),
    "not-found": (HTTPStatus.NOT_FOUND, "Not found"),
    "too-large": (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "Body too large"),
    "solver-failed": (HTTPStatus.INTERNAL_SERVER_ERROR, "The solver failed"),
    "unavailable": (HTTPStatus.SERVICE_UNAVAILABLE, "Service unavailable"),
    "internal": (HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error"),
}


def problem(kind: Kind, detail: str) -> Problem:
    status, title = _KINDS[kind]
    # An error may quote input that holds half a surrogate pair, which UTF-8 cannot carry.
    detail = detail.encode(errors="backslashreplace").decode()
    return Problem(type=f"urn:meshplan:problem:{kind}", title=title, status=status, detail=detail)


class ProblemError(MeshplanError):
    """Ends an HTTP request with a problem document."""

    def __init__(self, kind: Kind, detail: str) -> None:
        super().__init__(detail)
        self.problem = problem(kind, detail)
