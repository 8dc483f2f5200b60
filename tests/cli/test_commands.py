import json
import socket
import subprocess
import sys
from typing import NamedTuple

import pytest

import meshplan
from meshplan.cli import main
from meshplan.schemas.plan import Answer
from meshplan.schemas.units import format_bytes
from meshplan.solver.process.supervisor import SolverProcess
from tests import warm
from tests.schemas.examples import DEVICES_FILE, MLP_FILE, mlp, mlp_json
from tests.service.canned import canned_summary
from tests.service.running import Server

warm_solver = warm.warm_solver


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def words(self):
        return " ".join(self.out.split())


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["meshplan", *map(str, arguments)])
        with pytest.raises(SystemExit) as end:
            main()
        return Result(end.value.code, *capsys.readouterr())

    return run_command


def test_a_plan_is_shown_saved_and_verified(run, tmp_path):
    result = run("plan", MLP_FILE, "--devices", DEVICES_FILE, "--mesh", 4, "-o", "plan.json")
    assert result.status == 0
    plan = meshplan.Plan.load("plan.json")
    assert "Two-layer MLP on two workstations, 23.28 GiB per device" in result.words
    assert f"total {format_bytes(plan.summary.peak_bytes)}" in result.words
    assert "ddp/none" in result.words
    assert run("verify", MLP_FILE, "plan.json").status == 0

    content = json.loads((tmp_path / "plan.json").read_text())
    content["summary"]["peak_bytes"] -= 1
    (tmp_path / "plan.json").write_text(json.dumps(content))
    result = run("verify", MLP_FILE, "plan.json")
    assert (result.status, "the true peak is" in result.err) == (2, True)


@pytest.mark.usefixtures("warm_solver")
def test_json_is_alone_on_standard_output_and_the_flags_reach_the_request(run):
    flags = ["--devices", "H100:4", "--mesh", "2x2", "--recipe", "FSDP", "--accumulate", 2]
    result = run("plan", MLP_FILE, *flags, "--time-limit", 20, "--json")
    summary = meshplan.Summary.from_bytes(result.out.encode())
    options = summary.request.options
    assert (result.status, summary.graph_hash, summary.request.time_limit_s) == (0, mlp().hash, 20)
    assert (options.mesh, options.recipe, options.accumulate) == ((2, 2), "fsdp/none", 2)


@pytest.mark.usefixtures("warm_solver")
def test_just_under_the_minimum_is_refused_with_the_minimum_and_its_peak(run, tmp_path):
    least = json.loads(run("plan", MLP_FILE, "--objective", "memory", "--json").out)
    result = run("plan", MLP_FILE, "--memory", int(least["peak_bytes"] * 0.99), "-o", "plan.json")
    assert result.status == 3
    assert f"It fits in {format_bytes(least['peak_bytes'], round_up=True)}" in result.words
    assert "the peak is at step" in result.words
    assert "activations 4.00 GiB" in result.words.partition("Largest there")[2]
    assert not (tmp_path / "plan.json").exists()


@pytest.mark.usefixtures("warm_solver")
def test_optimizer_state_over_the_budget_is_itemised(run):
    content = mlp_json()
    state = {"name": "moments", "shape": [64, 4096, 16384], "role": "state"}
    content["tensors"].append(state | {"state_of": "up.weight"})
    meshplan.Graph.parse(content).save("heavy.json.gz")
    result = run("plan", "heavy.json.gz", "--memory", "15GiB", "--what-fits", 0)
    assert result.status == 3
    for item in ("parameters 512.00 MiB", "gradients", "optimizer state 16.00 GiB", "activations"):
        assert item in result.words


@pytest.mark.usefixtures("warm_solver")
def test_no_plan_in_time_has_its_own_status(run, monkeypatch):
    def give_up(solver, graph_json, request, **callbacks):
        return Answer(canned_summary(request, "unknown"), None)

    monkeypatch.setattr(SolverProcess, "solve", give_up)
    result = run("plan", MLP_FILE, "--json")
    assert (result.status, json.loads(result.out)["status"]) == (4, "unknown")
    assert "Raise the time limit" in result.err


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["plan", "[red]absent.json"], "Cannot read [red]absent.json"),
        (["plan", DEVICES_FILE], "its format is 'meshplan.devices/1'"),
        (["plan", MLP_FILE, "--devices", "absent.json"], "Cannot read absent.json"),
        (["plan", MLP_FILE, "--memory", "40"], "40GiB"),
        (["plan", MLP_FILE, "--mesh", "two"], "as in 8x4"),
        (["plan", MLP_FILE, "--accumulate", "0"], "accumulate"),
        (["plan", MLP_FILE, "-o", "absent/plan.json"], "there is no folder absent"),
        (["plan", "mine.json", "-o", "./mine.json"], "would overwrite an input"),
        (["verify", MLP_FILE, MLP_FILE], "'meshplan.plan/1' is needed"),
        (["serve", "--workers", "-1"], "MESHPLAN_WORKERS"),
        (["serve", "--host", "0.0.0.0", "--port", "0"], "--no-auth"),
        (["serve", "--port", "0", "--data", "mine.json"], "Cannot keep a database"),
    ],
)
@pytest.mark.usefixtures("warm_solver")
def test_bad_input_has_status_2_and_a_cure(run, arguments, words):
    mlp().save("mine.json")
    result = run(*arguments)
    assert (result.status, result.out) == (2, "")
    assert words in result.err


def test_a_port_in_use_is_explained(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", taken.getsockname()[1])
    assert (result.status, "Choose another --host or --port" in result.err) == (2, True)


def test_plan_on_a_server_and_again_from_its_cache(run, tmp_path):
    with Server(tmp_path / "data") as server:
        first, second = (run("plan", MLP_FILE, "--server", server.url, "--json") for _ in range(2))
    assert (first.status, first.out) == (0, second.out)
    assert ("cache" in first.err, "cache" in second.err) == (False, True)


@pytest.mark.usefixtures("warm_solver")
def test_capture_writes_a_graph_that_can_be_planned(run, tmp_path):
    (tmp_path / "tiny_factory.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Linear):\n"
        "    def forward(self, x):\n"
        "        return super().forward(x).square().mean()\n"
        "def make():\n"
        "    return Model(8, 4), (torch.zeros(2, 8),)\n"
    )
    flags = ["--precision", "fp32", "--optimizer", "sgd", "--target", "cpu"]
    result = run("capture", "py:tiny_factory:make", *flags, "-o", "graph.json.gz")
    assert (result.status, "36 parameters (144 B)" in result.out) == (0, True)
    summary = json.loads(run("plan", "graph.json.gz", "--json").out)
    assert (summary["status"], summary["request"]["devices"]["name"]) == ("optimal", "cpu")


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["plan", MLP_FILE], "solver"),
        (["serve"], "server"),
        (["capture", "hf:config.json", "-o", "graph.json"], "torch"),
    ],
)
def test_the_base_install_names_the_missing_extra(tmp_path, arguments, extra):
    absent = ["ortools", "numpy", "psutil", "torch", "fastapi", "sqlalchemy", "pydantic_settings"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
        "from meshplan.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, f"pip install 'meshplan[{extra}]'" in done.stderr) == (2, True)


@pytest.mark.usefixtures("warm_solver")
def test_a_search_saves_the_best_plan_with_the_graph_at_its_batch(run):
    asked = ["search", MLP_FILE, "--devices", "h100:2", "--global-batch", 2**18, "--recipe", "ddp"]
    result = run(*asked, "--memory", "8GiB", "-o", "plan.json", "--graph-output", "graph.json")
    assert result.status == 0
    assert "262,144 rows per step" in result.words
    assert "samples/s" in result.words
    assert run("verify", "graph.json", "plan.json").status == 0
    refusal = run(*asked, "--memory", "2.1GiB", "--json")
    assert refusal.status == 3
    assert {setup["state"] for setup in json.loads(refusal.out)["setups"]} == {"too_large"}
