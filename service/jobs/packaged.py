"""Graphs of some bundled models that come with the service, which so needs no PyTorch for them.

`examples/package_graphs.py` writes their files.
"""

from importlib.resources import files
from typing import Any, NamedTuple

from meshplan.adapters.models import bundled, hub_names
from meshplan.schemas.capture import CAPTURED_ROWS, CaptureRequest
from meshplan.schemas.document import decode_json
from meshplan.schemas.graph import Capture, Graph
from meshplan.service.db.tables import PackedGraph
from meshplan.service.jobs.intake import pack
from meshplan.service.limits import Limits

USUAL_RANK = 16


class Unpacked(NamedTuple):
    """A packaged graph as the store takes it, and its record."""

    graph: PackedGraph
    capture: Capture | None


class Packaged(NamedTuple):
    """One graph in `demo/`. A search makes any other batch from it."""

    file: str
    model: str
    seq: int
    is_qlora: bool = False
    batch: int = CAPTURED_ROWS

    @property
    def flags(self) -> dict[str, Any]:
        tuning = {"lora": USUAL_RANK, "quantize": "nf4"} if self.is_qlora else {}
        return {"batch": self.batch, "seq": self.seq} | tuning

    @property
    def words(self) -> str:
        return "QLoRA " * self.is_qlora + f"{self.seq // 1024}k"

    def content(self) -> bytes:
        return files("meshplan.service").joinpath("demo", self.file).read_bytes()


PACKAGED = (
    Packaged("llama-3.2-1b-2k.json.gz", "llama-3.2-1b", 2048),
    Packaged("llama-3.2-1b-8k.json.gz", "llama-3.2-1b", 8192),
    Packaged("llama-3-8b-2k.json.gz", "llama-3-8b", 2048),
    Packaged("llama-3-8b.json.gz", "llama-3-8b", 8192, batch=8),  # Also that of `serve --demo`.
    Packaged("llama-3-8b-qlora-2k.json.gz", "llama-3-8b", 2048, is_qlora=True),
    Packaged("llama-3-8b-qlora-8k.json.gz", "llama-3-8b", 8192, is_qlora=True),
    Packaged("llama-3-70b-8k.json.gz", "llama-3-70b", 8192),
    Packaged("mixtral-8x7b-8k.json.gz", "mixtral-8x7b", 8192),
)


def unpack(content: bytes, limits: Limits) -> Unpacked:
    graph = Graph.from_bytes(content)
    return Unpacked(pack(graph), graph.capture)


def bundled_request(model: str, flags: dict[str, Any]) -> CaptureRequest:
    config = decode_json(bundled()[model].read_bytes())
    return CaptureRequest.parse(
        {"config": config, "name": model, "hub_name": hub_names()[model]} | flags
    )


def packaged_for(model: str, flags: dict[str, Any]) -> Packaged | None:
    """The graph that a capture with these flags would give, but for its batch."""
    asked = bundled_request(model, flags)
    for each in PACKAGED:
        if (
            each.model == model
            and bundled_request(model, each.flags | {"batch": asked.batch}) == asked
        ):
            return each
    return None


def ready_variants(model: str) -> list[str]:
    return [each.words for each in PACKAGED if each.model == model]
