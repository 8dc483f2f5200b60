"""For load balancers and orchestrators."""

from importlib.metadata import version

import sqlalchemy as sa
from fastapi import APIRouter
from fastapi.responses import PlainTextResponse

from meshplan.schemas.job import Health
from meshplan.service.api.state import Service
from meshplan.service.db.tables import jobs
from meshplan.service.problems import DAMAGE, ProblemError

HEALTHY = Health(version=version("meshplan"))

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def get_health() -> Health:
    """The process is alive."""
    return HEALTHY


@router.get("/readyz")
def get_readiness(service: Service) -> Health:
    """The database answers and is not damaged, so jobs can be accepted. 503 if not."""
    if service.integrity.is_damaged:
        raise ProblemError("unavailable", DAMAGE)
    with service.engine.connect() as connection:
        connection.execute(sa.select(jobs.c.id).limit(1)).all()
    return HEALTHY


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: Service) -> PlainTextResponse:
    """The metrics, in Prometheus's text format."""
    return PlainTextResponse(service.metrics.text(), media_type="text/plain; version=0.0.4")
