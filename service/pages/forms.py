"""The page's form, read as the bodies of the API's own routes would be."""

import json
import re
from collections.abc import AsyncIterator
from typing import Any

import anyio.to_thread
from starlette.datastructures import FormData, UploadFile

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.request import Pins
from meshplan.service.api.state import AppState
from meshplan.service.jobs.intake import GraphReader
from meshplan.service.limits import Limits

PIECE_BYTES = 2**16


async def store_graph(form: FormData, service: AppState, project: str) -> str:
    """Gives the hash of the form's file, or else that of the stored graph which it names."""
    if upload := _file(form, "graph"):
        reader = GraphReader((text(form, "dims"),), upload.filename or "")
        graph = await service.bodies.read_stream(_pieces(upload), project, reader)
        await anyio.to_thread.run_sync(service.store.add_graph, project, graph)
        return graph.hash
    if graph_hash := text(form, "graph_hash"):
        return graph_hash
    raise InputError("There is no graph. Choose a graph's file, or an ONNX model.")


async def job_body(form: FormData, graph_hash: str, service: AppState, project: str) -> bytes:
    """The JSON that asks for the graph's plan."""
    options: dict[str, Any] = {}
    if mesh := text(form, "mesh"):
        options["mesh"] = re.split(r"\s*[x×,]\s*", mesh.lower())  # noqa: RUF001
    if pins := _file(form, "pins"):
        options["pins"] = await service.bodies.read_stream(_pieces(pins), project, _read_pins)
    devices: object = text(form, "devices")
    if described := _file(form, "devices_file"):
        devices = await service.bodies.read_stream(_pieces(described), project, _read_devices)
    limits = {name: text(form, name) or None for name in ("memory", "time_limit_s")}
    return json.dumps(
        {"graph": graph_hash, "devices": devices, "options": options} | limits
    ).encode()


def text(form: FormData, name: str) -> str:
    given = form.get(name)
    return given.strip() if isinstance(given, str) else ""


def _file(form: FormData, name: str) -> UploadFile | None:
    given = form.get(name)
    return given if isinstance(given, UploadFile) and given.filename else None


async def _pieces(upload: UploadFile) -> AsyncIterator[bytes]:
    while piece := await upload.read(PIECE_BYTES):
        yield piece


def _read_pins(body: bytes, limits: Limits) -> object:
    return Pins.from_bytes(body).model_dump(mode="json", exclude_defaults=True)["pins"]


def _read_devices(body: bytes, limits: Limits) -> object:
    return Devices.from_bytes(body).model_dump(mode="json")
