"""What a route is given: the service's parts, the project of its caller, and a page's bounds."""

from typing import Annotated

from fastapi import Depends, Query, Request

from meshplan.service.api.state import Parts


def parts_of(request: Request) -> Parts:
    parts: Parts = request.app.state.parts
    return parts


def project_of(request: Request) -> str:
    """As the gate found it."""
    project: str = request.state.project
    return project


# FastAPI would run a plain function on a thread.
async def _parts(request: Request) -> Parts:
    return parts_of(request)


async def _project(request: Request) -> str:
    return project_of(request)


Service = Annotated[Parts, Depends(_parts)]
Project = Annotated[str, Depends(_project)]
PageSize = Annotated[int, Query(ge=1, le=200)]
Cursor = Annotated[str | None, Query(description="The last page's `next_cursor`.")]
