"""The flags that several commands take, and how their values are read."""

import functools
import inspect
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from meshplan.schemas.devices import Devices
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph, OptimizerName, Precision, Quantization
from meshplan.schemas.units import parse_seconds

DEFAULT_DEVICES = {"cuda": "h100", "cpu": "cpu"}


def runtime_flag(text: str) -> Any:
    """A flag that says what the runtime can do."""
    return typer.Option(help=text, rich_help_panel="What the runtime can do")


def _capture_flag(text: str, default: str | bool = False, *names: str) -> Any:
    panel = "For a model that is to be captured"
    return typer.Option(*names, help=text, show_default=default, rich_help_panel=panel)


def duration_flag(text: str, default: str) -> Any:
    """A flag that takes seconds, or a duration such as 2m."""
    return typer.Option(help=text, show_default=default, parser=parse_seconds, metavar="DURATION")


_CAPTURE_FLAGS: dict[str, Any] = {
    "seq": Annotated[str | None, _capture_flag("The sequence length: 4096, or 8k.")],
    "batch": Annotated[
        int | None, _capture_flag("The rows of one pass, over all devices.", "one per device")
    ],
    "lora": Annotated[
        int | None, _capture_flag("Freeze an hf: model, and adapt its linear layers at this rank.")
    ],
    "quantize": Annotated[
        Quantization | None, _capture_flag("Store the frozen weights as bitsandbytes does.")
    ],
    "precision": Annotated[
        Precision | None,
        _capture_flag(
            "bf16-mixed keeps parameters in fp32, and computes in bf16.",
            "bf16-mixed; fp16-mixed on a T4",
        ),
    ],
    "optimizer": Annotated[
        OptimizerName | None, _capture_flag("The optimizer whose state and step to count.", "adamw")
    ],
    "mode": Annotated[
        Literal["train", "infer"] | None,
        _capture_flag("infer traces the forward pass alone.", "train"),
    ],
    "target": Annotated[
        Literal["cuda", "cpu"] | None,
        _capture_flag("Whose kernels to assume; no GPU is needed.", "cuda; cpu for --devices cpu"),
    ],
    "exact": Annotated[
        bool | None, _capture_flag("Keep eager's bits: no loss in chunks.", False, "--exact")
    ],
    "time_ops": Annotated[
        bool | None, _capture_flag("Time each distinct op on this machine.", False, "--time-ops")
    ],
}


def takes_capture_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the flags of a capture. Its parameter `capture` gets those that are set."""

    @functools.wraps(command)
    def with_flags(**given: Any) -> None:
        flags = {name: given.pop(name) for name in _CAPTURE_FLAGS}
        command(**given, capture={n: value for n, value in flags.items() if value is not None})

    own = [p for p in inspect.signature(command).parameters.values() if p.name != "capture"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)
        for name, flag in _CAPTURE_FLAGS.items()
    ]
    with_flags.__signature__ = inspect.Signature(own + added)  # type: ignore[attr-defined]
    with_flags.__annotations__ = {each.name: each.annotation for each in own + added}
    return with_flags


ModelArgument = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="hf:NAME, a config.json or py:MODULE:FACTORY, whose capture is cached; or a graph or "
        "an ONNX model.",
    ),
]
DEVICES_HELP = "8xH100, 'RTX 4090', h100:4x8 (4 hosts of 8), or a devices file."
DevicesFlag = Annotated[
    str | None, typer.Option(help=DEVICES_HELP, show_default="one h100, or cpu for a cpu graph")
]
MicroBatchFlag = Annotated[
    int | None, typer.Option(help="Fix the rows per data-parallel rank and pass.")
]
ScheduleFlag = Annotated[
    str | None,
    typer.Option(help="Try only this pipeline: gpipe, 1f1b, interleaved-1f1b or looped-bfs."),
]
LargestFlag = Annotated[
    Literal["batch", "seq"] | None,
    typer.Option(
        help="Seek the largest batch in one pass, up to --global-batch; or the longest sequence, "
        "up to --seq or else the model's own limit."
    ),
]
TokensFlag = Annotated[str | None, typer.Option(help="Give the days for so many tokens: 15T.")]
PriceFlag = Annotated[
    str | None, typer.Option(help="Give the cost, at this price per device hour: 2.50.")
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
DeepFlag = Annotated[
    bool, typer.Option(help="If nothing else fits, repeat or reorder ops, or offload the state.")
]
FusedFlag = Annotated[bool, runtime_flag("The runtime fuses light ops, as torch.compile does.")]
HoldGradientsFlag = Annotated[bool, runtime_flag("The runtime can reduce gradients once per step.")]
OffloadFlag = Annotated[bool, runtime_flag("The runtime can keep tensors in the host's memory.")]
InputsFlag = Annotated[
    Literal["whole", "local"], runtime_flag("A rank gets the whole batch, or its own rows.")
]


def read_devices(text: str | None, model: Graph | str, capture: dict[str, Any]) -> str | Devices:
    """The preset or the file that `--devices` names; by default, one device for the model."""
    if text is None:
        target = model.target if isinstance(model, Graph) else capture.get("target", "cuda")
        return DEFAULT_DEVICES[target]
    is_file = os.path.isfile(text) or os.sep in text or Path(text).suffix
    return Devices.load(text) if is_file else text


def read_mesh(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r" *[0-9]{1,9}( *[xX,] *[0-9]{1,9})* *", text):
        raise InputError(f"{text!r} is no mesh. Write axis sizes, outermost first, as in 8x4.")
    return [int(size) for size in re.findall("[0-9]+", text)]
