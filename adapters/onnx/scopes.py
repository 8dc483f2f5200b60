"""Which module a node belongs to, from the traces that exporters leave."""

import re
from itertools import zip_longest

import onnx

from meshplan.adapters.onnx.model import OnnxNode

_MODULES_KEY = "pkg.torch.onnx.name_scopes"


def scope_of(node: onnx.NodeProto) -> str:
    """From PyTorch's list of modules, or from a name such as `/layer1/layer1.0/conv1/Conv`."""
    for entry in node.metadata_props:
        if entry.key == _MODULES_KEY:
            return "".join(re.findall(r"'([^']*)'", entry.value)[-2:-1])
    parts = list(filter(None, node.name.split("/")[:-1]))
    pairs = zip_longest(parts, parts[1:], fillvalue="")
    return ".".join(part for part, child in pairs if not child.startswith(f"{part}."))


def scopes_from_parameters(nodes: list[OnnxNode]) -> None:
    """Where no node names its module, each joins that of the last parameter with a dotted name."""
    if any(node.scope for node in nodes):
        return
    scope = ""
    for node in nodes:
        names = (value.name for value in node.inputs if value and value.role == "parameter")
        node.scope = scope = next((n.rpartition(".")[0] for n in names if "." in n), scope)
