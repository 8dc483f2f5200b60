"""The flags that several commands take, and how their values are read."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph

DEFAULT_DEVICES = {"cuda": "h100", "cpu": "cpu"}


def runtime_flag(text: str) -> Any:
    """A flag that says what the runtime can do."""
    return typer.Option(help=text, rich_help_panel="What the runtime can do")


GraphFile = Annotated[Path, typer.Argument(metavar="GRAPH", help="A graph or an ONNX model.")]
DevicesFlag = Annotated[
    str | None,
    typer.Option(
        help="A preset such as h100:8 or h100:4x8 (4 hosts of 8), or a devices file.",
        show_default="one h100, or cpu for a cpu graph",
    ),
]
DegreesFlag = Annotated[
    str | None, typer.Option(help="The degrees of parallelism, such as tp=4,cp=2 or ep=8,etp=1.")
]
MeshFlag = Annotated[
    str | None,
    typer.Option(help="Axis sizes, outermost first: 8x4.", show_default="one axis per level"),
]
MemoryFlag = Annotated[
    str | None, typer.Option(help="The budget per device: 40GiB.", show_default="all of it")
]
RecipeFlag = Annotated[
    str | None,
    typer.Option(
        help="Plan exactly this recipe: ddp, zero2, fsdp, hsdp or fsdp+tp, and then /none (the "
        "default), /selective, /half or /block."
    ),
]
AccumulateFlag = Annotated[int, typer.Option(help="Backward calls per optimizer step.")]
InFlightFlag = Annotated[int, typer.Option(help="Forward passes per backward call.")]
PinsFlag = Annotated[Path | None, typer.Option(help="A file of choices that the solver must keep.")]
DimFlag = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=SIZE", help="Sets a named dimension of an ONNX model; repeatable."),
]
ServerFlag = Annotated[str | None, typer.Option(help="Solve on the service at this URL.")]
RuntimeFlag = Annotated[
    str, runtime_flag("What will run the plan: meshplan, megatron, torchtitan or llm-foundry.")
]
Tf32Flag = Annotated[bool, runtime_flag("Matmuls in float32 may use TF32.")]
FusedFlag = Annotated[bool, runtime_flag("The runtime fuses light ops, as torch.compile does.")]
HoldGradientsFlag = Annotated[bool, runtime_flag("The runtime can reduce gradients once per step.")]
OffloadFlag = Annotated[bool, runtime_flag("The runtime can keep tensors in the host's memory.")]
InputsFlag = Annotated[
    Literal["whole", "local"], runtime_flag("A rank gets the whole batch, or its own rows.")
]


def read_devices(text: str | None, graph: Graph) -> str | Devices:
    """The preset or the file that `--devices` names; by default, one device for the graph."""
    if text is None:
        return DEFAULT_DEVICES[graph.target]
    is_file = os.path.isfile(text) or os.sep in text or Path(text).suffix
    return Devices.load(text) if is_file else text


def read_mesh(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r" *[0-9]{1,9}( *[xX,] *[0-9]{1,9})* *", text):
        raise InputError(f"{text!r} is no mesh. Write axis sizes, outermost first, as in 8x4.")
    return [int(size) for size in re.findall("[0-9]+", text)]
