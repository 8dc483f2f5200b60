"""The frontier, what would fit, and ONNX, through the command."""

import csv
import json
from itertools import pairwise
from pathlib import Path

import pytest

from meshplan import Graph
from meshplan.schemas.studies import Frontier
from meshplan.solver.studies.rebatch import rebatch
from tests import warm
from tests.adapters.onnx.models import convnet
from tests.cli import test_commands
from tests.schemas.examples import MLP_FILE, SMALL_MLP_FILE, mlp

run, warm_solver = test_commands.run, warm.warm_solver
pytestmark = pytest.mark.usefixtures("warm_solver")


def test_the_frontier_comes_as_json_csv_and_a_page(run):
    Graph.load(SMALL_MLP_FILE).model_copy(update={"title": "=1+1"}).save("graph.json")
    flags = [
        "--devices",
        "cpu",
        "--time-limit",
        1,
        "--solves",
        4,
        "--csv",
        "f.csv",
        "-o",
        "f.html",
        "--json",
    ]
    result = run("frontier", "graph.json", *flags)
    frontier = Frontier.from_bytes(result.out.encode())
    assert (result.status, frontier.ended) == (0, True)
    assert len(frontier.points) > 1
    assert all(a.step_time_s > b.step_time_s for a, b in pairwise(frontier.points))
    rows = list(csv.DictReader(Path("f.csv").read_text().splitlines()))
    assert len(rows) == len(frontier.points) + len(frontier.baselines)
    assert float(rows[0]["step_time_s"]) == frontier.points[0].step_time_s
    assert "<h1>=1+1 on cpu</h1>" in Path("f.html").read_text()


def test_a_frontier_with_no_point_is_a_refusal(run):
    result = run("frontier", MLP_FILE, "--devices", "h100:4", "--memory", "3GiB")
    assert (result.status, "The step fits in" in result.words) == (3, True)


def test_a_refusal_says_what_would_fit_and_that_is_so(run):
    flags = ["--memory", "5GiB", "--json"]
    result = run("plan", MLP_FILE, "--devices", "h100:4", *flags)
    summary = json.loads(result.out)
    changes = {remedy["kind"]: remedy["change"] for remedy in summary["remedies"]}
    assert (result.status, summary["min_memory_bytes"] > 5 * 2**30) == (3, True)
    assert changes["devices"] in result.err
    flags += ["--what-fits", 0]
    assert run("plan", MLP_FILE, "--devices", changes["devices"], *flags).status == 0
    rows = int(changes["batch"].split()[3].replace(",", ""))
    rebatch(mlp(), rows).save("smaller.json")
    assert run("plan", "smaller.json", "--devices", "h100:4", *flags).status == 0


@pytest.mark.parametrize(("seconds", "has_hint"), [(0, False), (0.01, True)])
def test_the_checks_can_be_skipped_and_say_what_they_cost(run, seconds, has_hint):
    result = run("plan", MLP_FILE, "--memory", "3GiB", "--what-fits", seconds)
    assert (result.status, "allow for them with --what-fits" in result.words) == (3, has_hint)
    assert "Each of these fits" not in result.words


def test_an_onnx_model_is_known_by_its_content(run):
    Path("net.bin").write_bytes(convnet().SerializeToString())
    dims = ["--dim", "batch=64", "--dim", "side=224"]
    result = run("plan", "net.bin", *dims, "--devices", "h100:2", "-o", "plan.json")
    assert (result.status, "Warning" in result.out) == (0, False)
    assert "net on h100:2" in result.words
    assert run("verify", "net.bin", "plan.json", *dims).status == 0
    assert "--dim side=SIZE" in run("verify", "net.bin", "plan.json", *dims[:2]).err
    assert "--dim is for ONNX" in run("verify", MLP_FILE, "plan.json", *dims).err
