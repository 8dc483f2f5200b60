"""The kinds of error that the service reports. Their names are part of the API."""

from http import HTTPStatus
from typing import Literal

from meshplan.schemas.errors import MeshplanError
from meshplan.schemas.job import Problem

ErrorKind = Literal[
    "bad-input", "unauthorized", "forbidden", "not-found", "too-large", "too-many",
    "solver-failed", "capture-failed", "missing-extra", "unavailable", "internal",
]  # fmt: skip

LONGEST_DETAIL = 4000
DISK_FAILURE = "The service's disk is full or failing. The operator must make room on it."
DAMAGE = (
    "The service's database is damaged. The operator must stop the service, and load its last "
    "backup into a new database with `meshplan restore`."
)

_KINDS: dict[ErrorKind, tuple[HTTPStatus, str]] = {
    "bad-input": (HTTPStatus.UNPROCESSABLE_ENTITY, "Bad input"),
    "unauthorized": (HTTPStatus.UNAUTHORIZED, "A token is needed"),
    "forbidden": (HTTPStatus.FORBIDDEN, "Forbidden"),
    "not-found": (HTTPStatus.NOT_FOUND, "Not found"),
    "too-large": (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "Body too large"),
    "too-many": (HTTPStatus.TOO_MANY_REQUESTS, "The project is at a limit"),
    "solver-failed": (HTTPStatus.INTERNAL_SERVER_ERROR, "The solver failed"),
    "capture-failed": (HTTPStatus.INTERNAL_SERVER_ERROR, "The capture failed"),
    "missing-extra": (HTTPStatus.NOT_IMPLEMENTED, "An extra is not installed"),
    "unavailable": (HTTPStatus.SERVICE_UNAVAILABLE, "Service unavailable"),
    "internal": (HTTPStatus.INTERNAL_SERVER_ERROR, "Internal error"),
}


def problem(kind: ErrorKind, detail: str) -> Problem:
    status, title = _KINDS[kind]
    # An error may quote input of any length, with half a surrogate pair that UTF-8 cannot carry.
    if len(detail) > LONGEST_DETAIL:
        detail = f"{detail[: LONGEST_DETAIL // 2]} [...] {detail[-LONGEST_DETAIL // 2 :]}"
    detail = detail.encode(errors="backslashreplace").decode()
    return Problem(type=f"urn:meshplan:problem:{kind}", title=title, status=status, detail=detail)


class ProblemError(MeshplanError):
    """Ends an HTTP request, or a job, with a problem document."""

    def __init__(self, kind: ErrorKind, detail: str, retry_after_s: int | None = None) -> None:
        super().__init__(detail)
        self.problem = problem(kind, detail)
        self.headers = {"WWW-Authenticate": "Bearer"} if kind == "unauthorized" else {}
        if retry_after_s is not None:
            self.headers["Retry-After"] = str(retry_after_s)


def unknown_graph(graph_hash: str) -> ProblemError:
    return ProblemError("not-found", f"No graph has the hash {graph_hash}. POST it to /v1/graphs.")


def unknown_plan(plan_id: str) -> ProblemError:
    return ProblemError("not-found", f"No plan has the id {plan_id}. Use a job's `plan_id`.")
