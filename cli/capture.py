"""`meshplan capture`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from meshplan.adapters.captures import capture_flags, source_of
from meshplan.cli.flags import takes_capture_flags
from meshplan.cli.inputs import files_of
from meshplan.cli.terminal import check_writable, live_status, say
from meshplan.schemas.errors import require_extra
from meshplan.schemas.units import format_bytes


@takes_capture_flags
def capture(
    source: Annotated[
        str,
        typer.Argument(
            help="hf:NAME, a config.json or its folder for a Hugging Face model; or "
            "py:MODULE:FACTORY, your function that returns a model and its example inputs."
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The graph's file; gzipped if it ends in .gz.")
    ],
    *,
    capture: dict[str, Any],
) -> None:
    """Trace one step of a PyTorch model into a graph, with no weights and no GPU."""
    require_extra("torch")
    check_writable(output, *files_of(source))
    source, given = source_of(source) or source, capture_flags(capture)
    with live_status(f"Capturing {source}"):
        from meshplan.adapters.pytorch import capture_source

        graph = capture_source(source, **given)
        graph.save(output)
    parameters = [tensor for tensor in graph.tensors if tensor.role == "parameter"]
    count = (graph.capture and graph.capture.parameters) or sum(t.elements for t in parameters)
    size = format_bytes(sum(tensor.size_bytes for tensor in parameters))
    say(f"Wrote {output}: {len(graph.ops):,} ops, {count:,} parameters ({size}).")
    say(f"Hash {graph.hash}", "dim")
