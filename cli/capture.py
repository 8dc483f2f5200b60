"""`meshplan capture`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from meshplan.cli.terminal import check_writable, live_status, say
from meshplan.schemas.errors import require_extra
from meshplan.schemas.graph import OptimizerName, Precision
from meshplan.schemas.units import format_bytes


def capture(
    source: Annotated[
        str,
        typer.Argument(
            help="hf:NAME or hf:CONFIG.json for a Hugging Face model; or py:MODULE:FACTORY, "
            "your function that returns a model and its example inputs."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The graph's file; gzipped if it ends in .gz.")
    ],
    batch: Annotated[
        int | None, typer.Option(min=1, help="The global batch of one forward and backward pass.")
    ] = None,
    seq: Annotated[int | None, typer.Option(min=1, help="The sequence length.")] = None,
    precision: Annotated[
        Precision, typer.Option(help="bf16-mixed keeps parameters in fp32, and computes in bf16.")
    ] = "bf16-mixed",
    optimizer: Annotated[
        OptimizerName,
        typer.Option(help="The optimizer whose state and step to count."),
    ] = "adamw",
    mode: Annotated[
        Literal["train", "infer"], typer.Option(help="infer traces the forward pass alone.")
    ] = "train",
    target: Annotated[
        Literal["cuda", "cpu"], typer.Option(help="Whose kernels to assume; no GPU is needed.")
    ] = "cuda",
    exact: Annotated[
        bool, typer.Option("--exact", help="Keep eager's bits: never run the loss in chunks.")
    ] = False,
    time_ops: Annotated[
        bool, typer.Option("--time-ops", help="Time each distinct op on this machine's target.")
    ] = False,
) -> None:
    """Trace one step of a PyTorch model into a graph, with no weights and no GPU."""
    require_extra("torch")
    check_writable(output, Path(source.partition(":")[2]))
    with live_status(f"Capturing {source}"):
        from meshplan.adapters.pytorch import capture_source

        graph = capture_source(
            source,
            batch=batch,
            seq=seq,
            precision=precision,
            optimizer=optimizer,
            mode=mode,
            target=target,
            exact=exact,
            time_ops=time_ops,
        )
        graph.save(output)
    parameters = [tensor for tensor in graph.tensors if tensor.role == "parameter"]
    count = sum(tensor.elements for tensor in parameters)
    size = format_bytes(sum(tensor.size_bytes for tensor in parameters))
    say(f"Wrote {output}: {len(graph.ops):,} ops, {count:,} parameters ({size}).")
    say(f"Hash {graph.hash}", "dim")
