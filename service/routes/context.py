"""What a route is given: the service's parts, and the project of its caller."""

from typing import Annotated

from fastapi import Depends, Request

from meshplan.service.database import connect
from meshplan.service.jobs import Jobs
from meshplan.service.settings import DEFAULT_PROJECT, Settings
from meshplan.service.store import Store
from meshplan.service.waiting import Waiting


class Parts:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.engine = connect(settings)
        self.store = Store(self.engine)
        self.jobs = Jobs(self.engine, settings.remember_failure_s)
        self.waiting = Waiting(self.jobs)


async def _parts(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    return parts


async def _project() -> str:
    """There are no tokens, so every caller belongs to one project."""
    return DEFAULT_PROJECT


Service = Annotated[Parts, Depends(_parts)]
Project = Annotated[str, Depends(_project)]
