"""Runs the commands and the code of the README and the guides, a page at a time and in order.

To be quick, Llama has one small layer, and a solve has half a second by default.
What installs, never ends or takes minutes is checked against its program's options.
"""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import typer.main
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh

import meshplan
from meshplan.adapters.models import bundled
from meshplan.cli import main
from meshplan.cli.app import app
from meshplan.simulator import resolve
from tests import warm
from tests.adapters.onnx.models import convnet
from tests.runtime import tuned
from tests.schemas.examples import ROOT
from tests.service.running import Server

warm_solver = warm.warm_solver

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTES = [ROOT / "benchmarks/targets.md", ROOT / "tests/simulator/README.md"]
BLOCK = re.compile(r"^```(sh|python|json)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DEFAULT_URL = "http://127.0.0.1:8000"
# A synopsis, a service, a measurement, and a database that is not there.
ONLY_PARSED = re.compile(r"\[--|\b(ID|FILE|PROJECT|serve|worker|profile)\b|postgresql://")
SMALL_LLAMA = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
NODES = [{"cost_cpu": 1, "cost_ram": 1}] * 2
SHARDING = {
    "nodes": {"intervals": [[0, 1]], "costs": [[1, 2]], "usages": [[1, 1]]},
    "edges": {"nodes": [], "costs": []},
}
USERS_FILES = {
    "my_project/models.py": "import torch\n"
    "def build(batch): return torch.nn.Linear(4, 1), (torch.ones(batch, 4),)\n",
    "sharding.json.gz": json.dumps({"problem": SHARDING}),
    "resnet50.json": json.dumps({"nodes": NODES, "links": [{"source": 0, "target": 1}]}),
    "buffers.csv": "id,lower,upper,size\na,0,1,4\n",
}


class Output(NamedTuple):
    loss: torch.Tensor


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 3)

    def init_weights(self):
        self.layer.reset_parameters()

    def forward(self, x, labels=None):
        scores = self.layer(x)
        return scores if labels is None else Output(nn.functional.cross_entropy(scores, labels))


def users_names():
    """What the guides take the reader to have, anew for each block."""
    x, y, model = torch.ones(8, 4), torch.zeros(8, dtype=torch.long), Model()
    batch = {"x": x, "labels": y}
    return {
        **{"meshplan": meshplan, "torch": torch, "nn": nn, "Model": Model, "model": model},
        **{"x": x, "y": y, "args": (x,), "kwargs": {"labels": y}, "batch": batch},
        **{"batches": [(x, y)], "loader": [batch], "micro_batches": [batch]},
        "init_device_mesh": init_device_mesh,
        "optimizer": torch.optim.AdamW(model.parameters()),
    }


class Reader:
    def __init__(self, monkeypatch, service):
        self._monkeypatch, self._service = monkeypatch, service
        self._names = {}

    def follow(self, language, text):
        getattr(self, language)(text.replace(DEFAULT_URL, self._service.url))

    def json(self, text):
        if text.startswith("["):
            Path("pins.json").write_text(text)

    def python(self, text):
        # One CPU rank stands for the GPUs. A block that makes no model goes on with the last one.
        text = text.replace('"cuda", (4, 8)', '"cpu", (1,)').replace('"cuda"', '"cpu"')
        if "meshplan." in text:
            self._names |= users_names()
        if "init_device_mesh" in text:
            distributed.init_process_group(
                "gloo", store=distributed.HashStore(), rank=0, world_size=1
            )
        if "from_pretrained" in text:
            self._names |= {"checkpoint": tuned.saved("checkpoint", num_hidden_layers=1)}
            self._names |= {"batch": tuned.batch(), "loader": [tuned.batch()]}
        # Dynamo would take many seconds over the adapters.
        with torch.compiler.set_stance("force_eager" if "peft" in text else "default"):
            exec(text, self._names)
        if plan := getattr(self._names.get("model"), "plan", None):
            plan.save("plan.json")

    def sh(self, text):
        if re.search(r"^\w+=", text, re.MULTILINE):
            subprocess.run(["bash", "-euo", "pipefail", "-c", text], check=True)
            return meshplan.Plan.load("plan.json")
        for line in text.replace("\\\n", " ").splitlines():
            self._line(line, shlex.split(line.partition("&&")[0], comments=True))

    def _line(self, line, words):
        match words:
            case ["meshplan", *arguments] if ONLY_PARSED.search(line):
                check_options(arguments)
            case ["meshplan", *arguments]:
                status = re.search(r"# exits with (\d)", line)
                # A refusal takes a proof, for which half a second can be too short.
                patience = ["--time-limit", "60", "--what-fits", "0"] if status else []
                self._monkeypatch.setattr(sys, "argv", words + patience)
                with pytest.raises(SystemExit) as end:
                    main()
                assert end.value.code == (int(status[1]) if status else 0), line
            case ["python", "-m", module, *arguments]:
                check_script(module.replace(".", "/"), arguments)
            case ["torchrun", _, _, "--no-python", "meshplan", *arguments]:
                check_options(arguments)
            case ["torchrun", _, _, _, script, *arguments]:  # The tests of ranks run it.
                check_script(script, arguments)
            case ["python", *arguments]:
                subprocess.run([sys.executable, *arguments], check=True)
            case ["curl", *arguments]:
                subprocess.run(["curl", "--fail-with-body", *arguments], check=True)
            case ["make", target, *_]:
                assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
            case ["cp", source, _]:
                assert (ROOT / source).is_file()
            case _:
                assert words[:1] in ([], ["export"], ["docker"]), f"Nothing checks: {line}"


def check_options(arguments):
    command = typer.main.get_command(app)
    while hasattr(command, "commands"):
        command, arguments = command.commands[arguments[0]], arguments[1:]
    known = {flag for parameter in command.params for flag in parameter.opts}
    assert set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(arguments))) <= known, arguments


def check_script(name, arguments):
    places = (ROOT / name, ROOT / f"{name}.py", ROOT / name / "__main__.py")
    source = next(place for place in places if place.is_file()).read_text()
    for flag in (word for word in arguments if word.startswith("--")):
        assert f'"{flag}"' in source, flag


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("service")) as server:
        yield server


@pytest.fixture
def reader(tmp_path, monkeypatch, service, warm_solver):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MESHPLAN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(resolve, "DEFAULT_TIME_LIMIT_S", 0.5)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copytree(ROOT / "examples", "examples")
    llama = Path("examples/models/llama-3-8b.json")
    llama.write_text(json.dumps(json.loads(llama.read_text()) | SMALL_LLAMA))
    shrunk = json.loads(bundled()["llama-3-8b"].read_text()) | SMALL_LLAMA
    Path("bundled.json").write_text(json.dumps(shrunk))
    monkeypatch.setitem(bundled(), "llama-3-8b", tmp_path / "bundled.json")
    Path("model.onnx").write_bytes(convnet().SerializeToString())
    Path("my_project").mkdir()
    for name, text in USERS_FILES.items():
        Path(name).write_text(text)
    yield Reader(monkeypatch, service)
    if distributed.is_initialized():
        distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_can_be_followed(page, reader):
    for language, text in BLOCK.findall(page.read_text()):
        reader.follow(language, text)


@pytest.mark.parametrize("page", PAGES + NOTES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r'(?:\]\(|src=")([^)#:"]*)#?([\w-]*)[)"]', page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall("^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings}


def test_the_reference_is_current():
    reference = runpy.run_path(str(ROOT / "docs/make_reference.py"))["reference"]
    is_current = (ROOT / "docs/reference.md").read_text() == reference()
    assert is_current, "Run `make schemas`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_flags_and_settings_in_a_pages_text_exist(page):
    known = (ROOT / "docs/reference.md").read_text()
    known += "".join(script.read_text() for script in ROOT.glob("benchmarks/*.py"))
    for flag in re.findall(r"`(--[a-z][\w-]*)", page.read_text()):
        assert re.search(rf"{flag}(?![\w-])", known), flag
    for name in set(re.findall(r"`MESHPLAN_(\w+)`", page.read_text())) - {"TOKEN", "CACHE_DIR"}:
        assert f"`{name}`" in known or f"MESHPLAN_{name}" in known, name
