"""Runs the service: one API process and its workers."""

import contextlib
import ipaddress
import logging
import socket
from collections.abc import Callable

import uvicorn

from meshplan.schemas.errors import InputError
from meshplan.service.app import create_app
from meshplan.service.database import migrate
from meshplan.service.settings import Settings

# Long polls would otherwise hold up a shutdown for a minute.
SHUTDOWN_TIMEOUT_S = 1


def serve(settings: Settings, on_listening: Callable[[str], None]) -> None:
    """Serves until SIGINT or SIGTERM. Calls back with the URL once it takes connections."""
    logging.basicConfig(format="%(asctime)s %(name)s: %(message)s")
    with _listen(settings) as listener:
        migrate(settings)
        config = uvicorn.Config(
            create_app(settings),
            log_level="warning",
            timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
        )
        host, port = listener.getsockname()[:2]
        on_listening(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
        with contextlib.suppress(KeyboardInterrupt):  # Raised again after a clean shutdown.
            uvicorn.Server(config).run([listener])


def _listen(settings: Settings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first.
        if not (ipaddress.ip_address(address[0]).is_loopback or settings.no_auth):
            raise InputError(
                f"Anyone who can reach {settings.host} could read and submit graphs, as the "
                "service checks no credentials. Add --no-auth if you mean that."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Choose another --host or --port."
        ) from None
    # Connections inherit this. asyncio sets it only on sockets that name their protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
