"""Calls to a service, repeated while it is away or busy, and its replies as documents or errors."""

import contextlib
import gzip
import logging
import math
import random
import time
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, TypeVar

import httpx
from pydantic import ValidationError

from meshplan.schemas.document import Document
from meshplan.schemas.errors import InputError, MeshplanError
from meshplan.schemas.job import Problem

D = TypeVar("D", bound=Document)

BAD_INPUT_STATUSES = (HTTPStatus.REQUEST_ENTITY_TOO_LARGE, HTTPStatus.UNPROCESSABLE_ENTITY)
PASSING_STATUSES = (
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)
CONNECT_TIMEOUT_S = 10.0
FIRST_PAUSE_S = 0.2
LONGEST_PAUSE_S = 10.0
# A service that has never answered is more likely a wrong URL than one that is restarting.
FIRST_CONTACT_RETRY_S = 20.0
RETRY_S = 300.0

log = logging.getLogger("meshplan.client")
# Training scripts seed `random` alike on every rank, which would make the ranks retry in step.
_jitter = random.SystemRandom()


class ServiceError(MeshplanError):
    """The service could not be reached, refused a call, or ended a job without an answer.

    Attributes:
        problem: The service's own account, with its HTTP `status`, if it gave one.
    """

    def __init__(self, message: str, problem: Problem | None = None) -> None:
        super().__init__(message)
        self.problem = problem


class Connection:
    """Sends calls, and repeats them, which is safe since equal requests are stored once."""

    def __init__(
        self,
        url: str,
        token: str | None,
        timeout_s: float,
        retry_s: float | None,
        transport: httpx.BaseTransport | None,
    ) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise InputError(f"{url!r} is no URL of a service. Write it as http://HOST:PORT.")
        token = (token or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InputError("The token has characters that no token has. Copy it again.")
        self._name = str(base.copy_with(userinfo=b""))
        self._timeout_s = timeout_s
        self._retry_s = retry_s
        self._has_answered = False
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            transport=transport,
        )

    def close(self) -> None:
        self._http.close()

    def call(
        self, reply: type[D], method: str, path: str, body: Document | None = None, **query: Any
    ) -> D:
        response = self.send(method, path, body, **query)
        self.check(response)
        try:
            return reply.model_validate_json(response.content, extra="ignore")
        except ValidationError as error:
            raise ServiceError(
                f"{self._name} sent no {reply.__name__} that this version can read "
                f"({error.errors()[0]['msg']}). Check the URL, or upgrade meshplan."
            ) from None

    def send(
        self, method: str, path: str, body: Document | None = None, **query: Any
    ) -> httpx.Response:
        headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
        timeout_s = self._timeout_s + query.get("wait", 0.0)
        request = self._http.build_request(
            method,
            path,
            params={name: value for name, value in query.items() if value is not None},
            # With no time in it, all ranks send the same bytes, which the service reads once.
            content=gzip.compress(body.to_bytes(), compresslevel=6, mtime=0) if body else None,
            headers=headers if body else None,
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, CONNECT_TIMEOUT_S)),
        )
        return self._persist(request)

    def check(self, response: httpx.Response) -> None:
        if response.is_success:
            return
        try:
            problem = Problem.model_validate_json(response.content, extra="ignore")
        except ValidationError:  # The reply to a HEAD has no body either.
            is_refused = response.status_code == HTTPStatus.UNAUTHORIZED
            cure = "that the URL is that of a working meshplan service"
            raise ServiceError(
                f"{self._name} answered {response.status_code} {response.reason_phrase}. "
                f"Check {'the token, which MESHPLAN_TOKEN can give' if is_refused else cure}."
            ) from None
        raise error_of(problem)

    def _persist(self, request: httpx.Request) -> httpx.Response:
        """The first reply that a repeat would not change, or the last that there was time for."""
        failed_at, pause_s = None, FIRST_PAUSE_S
        while True:
            response, least_s = None, 0.0
            try:
                response = self._http.send(request)
            except httpx.RequestError as error:
                cause = str(error) or type(error).__name__
            else:
                self._has_answered = True
                if response.status_code not in PASSING_STATUSES:
                    return response
                cause, least_s = response.reason_phrase, _retry_after_s(response)
            is_first_failure = failed_at is None
            failed_at = failed_at or time.monotonic()
            left_s = failed_at + self._patience_s - time.monotonic()
            if least_s >= left_s:
                if response is not None:
                    return response
                raise ServiceError(
                    f"No answer from {self._name} ({cause}). "
                    "Check the URL, and that `meshplan serve` runs there."
                )
            if is_first_failure:
                log.warning("%s: %s. Trying again for up to %.0f s.", self._name, cause, left_s)
            time.sleep(min(least_s + _jitter.uniform(pause_s / 2, pause_s), left_s))
            pause_s = min(2 * pause_s, LONGEST_PAUSE_S)

    @property
    def _patience_s(self) -> float:
        if self._retry_s is not None:
            return self._retry_s
        return RETRY_S if self._has_answered else FIRST_CONTACT_RETRY_S


def error_of(problem: Problem) -> MeshplanError:
    if problem.status in BAD_INPUT_STATUSES:
        return InputError(problem.detail)
    return ServiceError(problem.detail, problem)


def _retry_after_s(response: httpx.Response) -> float:
    """The wait that `Retry-After` asks for, as a number of seconds or as a date."""
    text = response.headers.get("Retry-After", "")
    with contextlib.suppress(ValueError):
        return seconds if 0 <= (seconds := float(text)) < math.inf else 0.0
    with contextlib.suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(text).timestamp() - time.time())
    return 0.0
