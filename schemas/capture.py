"""How a graph was captured from a model, so that the model can be traced the same way again."""

from typing import Literal

from pydantic import Field

from meshplan.schemas.document import Record

Precision = Literal["fp32", "bf16", "bf16-mixed"]


class Capture(Record):
    """The settings of a capture. They are part of neither a graph's hash nor a plan's id."""

    mode: Literal["train", "infer"] = "train"
    optimizer: str = Field("adamw", max_length=64)
    precision: Precision | None = Field(None, description="Default: the model's own dtypes.")
    autocast: str | None = Field(
        None, max_length=64, description="The dtype of the autocast in force, such as bfloat16."
    )
    loss_fn: bool = Field(False, description="A loss function was given beside the model.")
    loss_only: bool = Field(False, description="Every output but the loss was dropped.")
    portable: bool = Field(False, description="CUDA's kernels were chosen without a GPU.")
    routes_experts: bool = Field(True, description="Experts were traced as routed matmuls.")
    threads: int = Field(2, ge=1, description="For which CPU kernels' workspace was counted.")
    vector_floats: int = Field(16, ge=1, description="In one of that CPU's vector registers.")
    derived: bool = Field(
        False, description="Read from a plan's contents, since its graph had no such record."
    )
