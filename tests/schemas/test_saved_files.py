"""Files as people save them give the clean file's result, or a message with the line."""

import gzip
import json

import pytest

from meshplan import Devices, Graph, InputError
from meshplan.cli.inputs import read_graph
from meshplan.schemas.request import Pins
from tests.schemas.examples import DEVICES_FILE, MLP_FILE

DEVICES_YAML = """\
# Two workstations, with two cards each.
name: two workstations
memory_bytes: 25e9
reserve_bytes: 1_000_000_000
flops_per_s: {bfloat16: 140e12, float32: 5.0e13}
memory_bandwidth_bytes_per_s: 850E9
launch_s: 5e-6
levels:
  - &hosts {name: hosts, size: 2, bandwidth_bytes_per_s: 10e9, latency_s: 1e-5}
  - {<<: *hosts, name: devices, bandwidth_bytes_per_s: 20e9, latency_s: 5e-6}
"""
PINS = [{"scope": "*.mlp", "recompute": "always"}, {"tensor": "é", "layout": ["S0:1x8", "R"]}]
PINS_YAML = '- scope: "*.mlp"\n  recompute: always\n- tensor: é\n  layout: [S0:1x8, R]\n'
SAVINGS = {
    "plain": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzipped": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig")),
}


@pytest.mark.parametrize("saving", SAVINGS)
def test_how_a_file_is_saved_does_not_matter(tmp_path, saving):
    def saved(text):
        (path := tmp_path / "file.txt").write_bytes(SAVINGS[saving](text))
        return path

    assert read_graph(saved(MLP_FILE.read_text())).hash == Graph.load(MLP_FILE).hash
    for text in (DEVICES_FILE.read_text().replace("  ", "\t"), DEVICES_YAML):
        assert Devices.load(saved(text)) == Devices.load(DEVICES_FILE)
    for text in (json.dumps(PINS, ensure_ascii=False), PINS_YAML):
        assert Pins.load(saved(text)) == Pins.parse(PINS)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"- op: a\n  recompute: never\n- op: *.mlp\n", "line 3.*in quotes"),
        (b'[{"op": "a"\n "recompute": "never"}]', "line 2"),
        (b"- op: a\n\trecompute: never", "line 2.*with spaces"),
        (b"- op: a\n  recompute: never\n  op: b\n", "Line 3 gives 'op' a second time"),
        (PINS_YAML.encode("cp1252"), "Line 3.*UTF-8"),
        (b"- op: !!python/name:os.system\n", "line 1.*constructor"),
        (b"- op: 2026-13-01\n", "cannot be read"),
        (b"&a [*a]", "aliases expand"),
        (b"- " * 5000, "cannot be read"),
        (b"# No pins yet.\n", "is empty"),
        (b'- op: "\\UFFFFFFFF"', "cannot be read"),
        (b"- op: " + b"1:" * 300 + b"1", "line 1 has a number of over"),
        (b"- " + b"[" * 2000, "line 1 is within over 64 brackets"),
    ],
    ids=range(13),
)
def test_what_is_unclear_is_refused_with_its_place(data, message):
    with pytest.raises(InputError, match=message):
        Pins.from_bytes(data)


def test_aliases_cannot_multiply_a_file():
    lines = ["a0: &a0 [x, x]", *(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]" for n in range(60))]
    with pytest.raises(InputError, match="aliases expand"):
        Devices.from_bytes("\n".join(lines).encode())


def test_a_graph_in_another_encoding_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "graph.json").write_bytes('{\n"title": "é"}'.encode("cp1252"))
    with pytest.raises(InputError, match="line 2 is not UTF-8"):
        read_graph(path)


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"\r\n", "is empty"), (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull")],
)
def test_a_file_without_its_content_is_called_so(tmp_path, data, message):
    (path := tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(InputError, match=message):
        read_graph(path)
