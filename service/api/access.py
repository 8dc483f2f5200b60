"""Who is calling: a token names the project, and with no tokens other sites are kept out."""

import asyncio
import functools
import ipaddress
import math
import time
from urllib.parse import urlsplit

import sqlalchemy as sa
from starlette.datastructures import Headers

from meshplan.service.api.coalescing import SingleFlight
from meshplan.service.db.tokens import REFRESH_S, Keyring, Tokens
from meshplan.service.problems import ProblemError
from meshplan.service.settings import DEFAULT_PROJECT, Settings

TOKEN_COOKIE = "meshplan_token"
SIGN_IN_PATH = "/ui/sign-in"


def is_page(path: str) -> bool:
    return path == "/" or path.startswith("/ui/")


class Access:
    """Finds the project of a caller, or refuses the call."""

    def __init__(self, engine: sa.Engine, settings: Settings, is_exposed: bool) -> None:
        """`is_exposed` says that the service listens beyond loopback."""
        self._tokens = Tokens(engine)
        self._is_exposed = is_exposed
        self._may_be_open = settings.no_auth or not is_exposed
        names = f"localhost {settings.host} {settings.allowed_hosts}"
        self._hosts = frozenset(names.lower().replace(",", " ").split())
        self._keyring, self._read_at = Keyring(False, {}), -math.inf
        self._reading: SingleFlight[None, None] = SingleFlight()

    async def project(self, method: str, headers: Headers, cookie: str | None = None) -> str:
        """The caller's project. `cookie` is the token of a browser that has signed in."""
        await self._refresh()
        if self._keyring.is_empty and self._may_be_open:
            self._check_host(headers)
            _check_site(method, headers)
            return DEFAULT_PROJECT
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" and cookie:
            check_own_page(method, headers)
            token = cookie
        elif scheme.lower() != "bearer":
            raise ProblemError(
                "unauthorized",
                "This service needs a token. Set MESHPLAN_TOKEN, or send the header "
                "`Authorization: Bearer TOKEN`. `meshplan tokens create` makes one.",
            )
        if (project := self._keyring.project_of(token.strip())) is None:
            raise ProblemError("unauthorized", "The token is unknown or revoked. Get a new one.")
        return project

    async def project_of(self, token: str) -> str | None:
        await self._refresh()
        return self._keyring.project_of(token)

    async def _refresh(self) -> None:
        if time.monotonic() > self._read_at + REFRESH_S:
            await self._reading.run(None, self._read_keyring)

    async def _read_keyring(self) -> None:
        began = time.monotonic()
        self._keyring = await asyncio.to_thread(self._tokens.keyring)
        self._read_at = began

    def _check_host(self, headers: Headers) -> None:
        """Refuses an unknown host name, which another site may have pointed at our address."""
        is_browser = "origin" in headers or headers.get("user-agent", "").startswith("Mozilla")
        if self._is_exposed and not is_browser:
            return
        if not _is_ours(headers.get("host", "localhost"), self._hosts):
            raise ProblemError(
                "forbidden",
                "With no tokens, the service answers only to localhost and to IP addresses. "
                "Create a token, or list this host's name in MESHPLAN_ALLOWED_HOSTS.",
            )


@functools.lru_cache(maxsize=64)
def _is_ours(host: str, names: frozenset[str]) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def check_own_page(method: str, headers: Headers) -> None:
    """Refuses a change that no page of ours asked for: a browser sends its cookie regardless."""
    _check_site(method, headers)
    if method not in ("GET", "HEAD") and "origin" not in headers:
        raise ProblemError("forbidden", "Only the service's own pages may do this. Send a token.")


def _check_site(method: str, headers: Headers) -> None:
    origin = headers.get("origin")
    is_foreign = origin is not None and origin.partition("://")[2] != headers.get("host")
    is_followed_link = method == "GET" and headers.get("sec-fetch-dest") == "document"
    is_embedded = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign or (is_embedded and not is_followed_link):
        raise ProblemError(
            "forbidden", "A page on another site may not call this service without a token."
        )
