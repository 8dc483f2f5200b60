"""The documents with which a service captures a Hugging Face model from its configuration."""

import math
import sys
from datetime import datetime
from typing import Literal

from pydantic import ConfigDict, Field, JsonValue, field_validator

from meshplan.schemas.document import Document, format_field
from meshplan.schemas.graph import Capture, Graph, OptimizerName, Precision, Quantization
from meshplan.schemas.job import OPEN_STATES, JobState, Problem
from meshplan.schemas.request import Hash
from meshplan.schemas.units import Length

CAPTURED_ROWS = 2
"""The least batch from which a search can make other batches."""


class CaptureRequest(Document):
    """Asks a service for a model's graph. The fields are the flags of `meshplan capture`."""

    model_config = ConfigDict(allow_inf_nan=True)

    format: Literal["meshplan.capture-request/1"] = format_field("meshplan.capture-request/1")
    config: dict[str, JsonValue] = Field(description="The content of the model's config.json.")
    name: str = Field(
        "", max_length=80, description="The model's name in titles; by default from its config."
    )
    hub_name: str | None = Field(
        None,
        max_length=200,
        pattern=r"^\w[\w.-]*(/\w[\w.-]*)?$",
        description="The name by which a launch loads the weights. The service fetches nothing.",
    )
    batch: int = Field(CAPTURED_ROWS, ge=1, le=2**20, description="The rows of one pass.")
    seq: Length | None = Field(None, description="A language model's sequence length: 4096, or 8k.")
    precision: Precision = Field("bf16-mixed", description="The dtypes.")
    optimizer: OptimizerName = Field("adamw", description="The optimizer to count.")
    mode: Literal["train", "infer"] = Field("train", description="What to trace.")
    target: Literal["cuda", "cpu"] = Field("cuda", description="Whose kernels to assume.")
    exact: bool = Field(False, description="Keep eager's bits: never run the loss in chunks.")
    lora: int | None = Field(
        None, ge=1, le=2**14, description="Train only LoRA adapters of this rank."
    )
    quantize: Quantization | None = Field(
        None, description="Store the frozen weights as bitsandbytes does."
    )

    @field_validator("config")
    @classmethod
    def _make_finite(cls, config: dict[str, JsonValue]) -> JsonValue:
        return _finite(config)

    def labelled(self, captured: Graph) -> Graph:
        """The graph of this request, with its title and source in place of those of a file."""
        tuning = self.lora and f"{'QLoRA' if self.quantize == 'nf4' else 'LoRA'} {self.lora}"
        stored = self.quantize if self.quantize == "int8" or not self.lora else None
        shape = captured.title.rpartition(", ")[2]
        record = captured.capture
        if record and self.hub_name:
            record = record.model_copy(update={"source": f"hf:{self.hub_name}"})
        title = ", ".join(filter(None, (self.name, tuning or None, stored, shape)))
        return captured.model_copy(update={"title": title, "capture": record})


def _finite(value: JsonValue) -> JsonValue:
    """Some configs have Infinity for no limit, which JSON cannot carry."""
    match value:
        case dict():
            return {key: _finite(each) for key, each in value.items()}
        case list():
            return list(map(_finite, value))
        case float() if math.isnan(value):
            raise ValueError("a value is NaN. Give a number.")
        case float() if math.isinf(value):
            return math.copysign(sys.float_info.max, value)
    return value


class CaptureJob(Document):
    """One capture on a service, shared by all who ask for the same."""

    format: Literal["meshplan.capture-job/1"] = format_field("meshplan.capture-job/1")
    id: str = Field(description="The name of the capture in the routes.")
    state: JobState = Field(description="As for any job.")
    request: CaptureRequest = Field(
        description="What is captured. Its config lacks the keys that name code."
    )
    graph_hash: Hash | None = Field(None, description="The stored graph, once it has succeeded.")
    capture: Capture | None = Field(
        None,
        description="Its record. The stored graph has that of the first model of its shape.",
    )
    warnings: tuple[str, ...] = Field((), description="What to know before relying on the graph.")
    error: Problem | None = Field(None, description="The cause, if it failed.")
    created_at: datetime = Field(description="When it was accepted.")
    started_at: datetime | None = Field(None, description="When a worker last took it.")
    finished_at: datetime | None = Field(None, description="When it ended.")

    @property
    def ended(self) -> bool:
        return self.state not in OPEN_STATES
