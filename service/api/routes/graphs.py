"""Graphs, by hash."""

from http import HTTPStatus
from typing import Annotated

import anyio.to_thread
from fastapi import APIRouter, Query, Request, Response

from meshplan.schemas.graph import Graph
from meshplan.schemas.job import GraphReceipt
from meshplan.service.api.bodies import documented_body, stored_response
from meshplan.service.api.state import Project, Service
from meshplan.service.jobs.intake import GraphReader
from meshplan.service.problems import unknown_graph

router = APIRouter(prefix="/v1", tags=["graphs"])


@router.post("/graphs", openapi_extra=documented_body("Graph"))
async def upload_graph(
    request: Request,
    service: Service,
    project: Project,
    dim: Annotated[
        tuple[str, ...], Query(description="NAME=SIZE, for each open dimension of an ONNX model.")
    ] = (),
) -> GraphReceipt:
    """Checks and stores a graph or an ONNX model, gzipped or not. A repeat changes nothing."""
    graph = await service.bodies.read(request, project, GraphReader(dim))
    await anyio.to_thread.run_sync(service.store.add_graph, project, graph)
    return GraphReceipt(hash=graph.hash)


@router.head("/graphs/{hash}", response_class=Response)
async def has_graph(hash: str, service: Service, project: Project) -> Response:
    """200 if the graph is stored and 404 if not. Ask this before uploading."""
    if not await service.shared_read(service.store.has_graph, project, hash):
        raise unknown_graph(hash)
    return Response(status_code=HTTPStatus.OK)


@router.get("/graphs/{hash}", response_model=Graph)
async def get_graph(hash: str, request: Request, service: Service, project: Project) -> Response:
    """The graph, with the title and metadata of its first upload."""
    content = await service.shared_read(service.store.graph, project, hash)
    if content is None:
        raise unknown_graph(hash)
    return await stored_response(request, content)
