"""The hand-written example, as the tests of several folders use it."""

import json
from pathlib import Path

from meshplan import Graph

ROOT = Path(__file__).parents[2]
MLP_FILE = ROOT / "examples/mlp.json"
SMALL_MLP_FILE = ROOT / "examples/small_mlp.json"
DEVICES_FILE = ROOT / "examples/devices.json"


def mlp_json():
    return json.loads(MLP_FILE.read_text())


def mlp(variant=None):
    """Graphs of different variants have different hashes and equal plans."""
    content = mlp_json()
    if variant is not None:
        content["ops"][0]["attributes"] = {"variant": variant}
    return Graph.parse(content)
