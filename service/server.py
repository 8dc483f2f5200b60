"""Runs the service: one API process and its workers."""

import contextlib
import gc
import ipaddress
import resource
import signal
import socket
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn

from meshplan.schemas.errors import InputError
from meshplan.service import logs
from meshplan.service.api.state import AppState
from meshplan.service.app import create_app
from meshplan.service.db.migrations import migrate, opened
from meshplan.service.db.tokens import Tokens
from meshplan.service.settings import Settings
from meshplan.service.worker.pool import WorkerPool

BACKLOG = 4096
# Longer than clients keep an idle connection, so that they never write to one as it closes.
KEEP_ALIVE_S = 75


class _Server(uvicorn.Server):
    """Uvicorn's server, which on a signal also winds down the workers and the long polls."""

    def __init__(self, service: AppState, pool: WorkerPool) -> None:
        config = uvicorn.Config(
            create_app(service),
            log_config=None,
            access_log=False,
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=max(1, round(service.settings.drain_s)),
        )
        super().__init__(config)
        self._service, self._pool = service, pool

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._pool.wind_down(sig)
        super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.waiting.close()
        self._service.waiting_for_captures.close()
        await super().shutdown(sockets)


def serve(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Serves until SIGINT or SIGTERM. Calls back with the URL once it takes connections."""
    family, address = _resolve(settings)
    is_exposed = not ipaddress.ip_address(address[0]).is_loopback
    if is_exposed and not settings.no_auth:
        _require_tokens(settings)
    with _listen(settings, family, address) as listener:
        migrate(settings)
        logs.configure(settings.log_level)
        _allow_many_connections()
        service = AppState(settings, is_exposed)
        with service.running(), WorkerPool(settings) as pool:
            server = _Server(service, pool)
            for sig in (signal.SIGINT, signal.SIGTERM):  # Also before uvicorn sets them, and after.
                signal.signal(sig, server.handle_exit)
            host, port = listener.getsockname()[:2]
            on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
            gc.freeze()  # Or each full collection would pause all requests to walk the imports.
            server.run([listener])


def _require_tokens(settings: Settings) -> None:
    with opened(settings) as engine:
        if not Tokens(engine).all():
            raise InputError(
                f"Anyone who can reach {settings.host} could read and submit graphs, as the "
                "service has no tokens. Make one with `meshplan tokens create PROJECT`, or add "
                "--no-auth if you mean that."
            )


def _resolve(settings: Settings) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(settings, error) from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
    return family, address


def _listen(settings: Settings, family: int, address: tuple[Any, ...]) -> socket.socket:
    try:
        listener = socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None
    # Connections inherit this. asyncio sets it only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _cannot_listen(settings: Settings, error: Exception) -> InputError:
    return InputError(
        f"Cannot listen on {settings.host}:{settings.port}: {getattr(error, 'strerror', error)}. "
        "Choose another --host or --port."
    )


def _allow_many_connections() -> None:
    """Raises the limit of open files, whose usual 1,024 is fewer than a large run's ranks."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
