"""A kept capture is never that of another model than the user's files now describe."""

import sys
from pathlib import Path

import pytest

from meshplan.adapters.captures import Source

FACTORY = """
from pathlib import Path

import torch


def make():
    width = int(Path("width.txt").read_text())
    layers = [torch.nn.Linear(width, width, bias=False) for _ in range(DEPTH)]
    return torch.nn.Sequential(*layers), (torch.zeros(2, width),)
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", str(tmp_path / "cache"))
    Path("sized.py").write_text(f"DEPTH = 1{FACTORY}")
    Path("width.txt").write_text("4")
    yield
    del sys.modules["sized"]


def parameters():
    graph = Source("py:sized:make").graph(mode="infer")
    return sum(tensor.elements for tensor in graph.tensors if tensor.role == "parameter")


def test_a_file_that_the_factory_reads_is_part_of_the_model():
    assert parameters() == 16
    assert Source("py:sized:make").recall({"mode": "infer"})
    Path("width.txt").write_text("8")
    assert parameters() == 64


def test_a_module_that_was_edited_after_its_import_leaves_nothing_in_the_cache():
    assert parameters() == 16
    Path("sized.py").write_text(f"DEPTH = 10{FACTORY}")
    parameters()
    del sys.modules["sized"]  # As in a new process.
    assert parameters() == 160
