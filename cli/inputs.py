"""Recognises an input file by its content, whatever its name."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from meshplan.adapters.captures import source_of
from meshplan.adapters.models import bundled
from meshplan.adapters.onnx import is_onnx, parse_dims, read_onnx
from meshplan.schemas.document import decompress, suggestion
from meshplan.schemas.errors import InputError
from meshplan.schemas.graph import Graph
from meshplan.solver.contests.buffer_list import read_buffer_list
from meshplan.solver.contests.node_link import is_node_link, read_node_link
from meshplan.solver.contests.problems import PublicProblem
from meshplan.solver.contests.xla import decode_sharing_rows, is_xla, read_xla

# A line that opens an object, perhaps after a byte order mark.
JSON_START = re.compile(rb"^[^!-~]*\[?\s*\{", re.MULTILINE)
# How `Graph.save` begins a file.
SAVED_GRAPH_START = b'{"format":"meshplan.graph/'
GIT_LFS_POINTER = b"version https://git-lfs"


def files_of(model: str) -> tuple[Path, ...]:
    """The files that a command's model may be read from, which no output must overwrite."""
    source = source_of(model) or f":{model}"
    scheme, _, name = source.partition(":")
    return (
        (Path(name.rpartition(":")[0]),)
        if scheme == "py"
        else (Path(name), Path(name, "config.json"))
    )


def source_in(model: str, dims: Sequence[str] | None, capture: dict[str, Any]) -> str | None:
    """The source that a command's model stands for, or None for a file. Refuses stray flags."""
    if source := source_of(model):
        if dims:
            raise InputError("--dim is for ONNX models, and this is none. Leave it out.")
        return source
    if os.path.isdir(model):
        raise InputError(
            f"The folder {model} has no config.json. Give a model's folder, or a file."
        )
    if not os.path.exists(model) and (capture or not Path(model).suffix):
        raise InputError(
            f"Cannot read {model}: there is no such file.{suggestion(model.lower(), bundled())} "
            f"For a model on the Hugging Face hub, write hf:{model}."
        )
    for name in capture:
        read_input(Path(model), dims=dims)  # If it is a damaged config, that is the cause.
        raise InputError(
            f"--{name.replace('_', '-')} is for an hf: or py: source, and {model} is a file. "
            "Leave it out, or give the source."
        )
    return None


def read_model(model: str, dims: Sequence[str] | None, capture: dict[str, Any]) -> Graph | str:
    """A graph, or a source that is still to be captured."""
    return source_in(model, dims, capture) or read_graph(Path(model), dims)


def read_input(
    path: Path,
    on_graph: Callable[[bytes], None] | None = None,
    dims: Sequence[str] | None = None,
) -> Graph | PublicProblem:
    """`on_graph` gets the JSON of a graph before that is checked, which takes a while.

    `dims` sets an ONNX model's named dimensions, each as `NAME=SIZE`.
    """
    try:
        data = decompress(path.read_bytes())
        if not data or data.isspace():
            raise InputError("It is empty. Save it again, with its content.")
        if data.startswith(GIT_LFS_POINTER):
            raise InputError("This is a pointer of Git LFS. Fetch the file with `git lfs pull`.")
        if is_onnx(data):
            return read_onnx(data, parse_dims(dims or ()), path.name.partition(".")[0])
        if dims:
            raise InputError("--dim is for ONNX models, and this file is none. Leave it out.")
        return _read(data, on_graph)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def read_graph(path: Path, dims: Sequence[str] | None = None) -> Graph:
    found = read_input(path, dims=dims)
    if not isinstance(found, Graph):
        raise InputError(f"{path} is a public problem and no graph. Give it to `meshplan plan`.")
    return found


def _read(data: bytes, on_graph: Callable[[bytes], None] | None) -> Graph | PublicProblem:
    if on_graph and data.startswith(SAVED_GRAPH_START):
        on_graph(data)
        return Graph.from_bytes(data)
    try:
        content = decode_sharing_rows(data)
    except InputError:
        if JSON_START.search(data[:1024]):
            raise
        return read_buffer_list(data)
    if is_xla(content):
        return read_xla(content)
    if is_node_link(content):
        return read_node_link(content)
    if on_graph:
        on_graph(data)
    return Graph.parse(content)
