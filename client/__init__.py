"""The HTTP client of the planning service."""

from meshplan.client.client import Client
from meshplan.client.connection import ServiceError

__all__ = ["Client", "ServiceError"]
