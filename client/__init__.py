"""The HTTP client of the planning service."""

from meshplan.client.client import Client, ServiceError

__all__ = ["Client", "ServiceError"]
