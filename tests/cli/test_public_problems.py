"""`meshplan plan` on the three public formats."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli import test_commands
from tests.schemas.examples import MLP_FILE
from tests.solver.engines.test_pack import NEEDS_A_GAP

run = test_commands.run

IDS = ["007", "[red]a,b", *"cdefgh"]
NODES = {"a": (7, 4), "b": (2.5, 4), "c": (1, 2), "d": (1, 7), "e": (1, 1), "f": (1, 1)}
LINKS = ["ac", "bc", "cd", "de", "af", "bf", "ef"]
SHARDING = {
    "nodes": {"costs": [[2**53 + 1, 2**53 + 9], [0, 3]], "usages": [[6, 1], [6, 1]],
              "intervals": [[0, 2], [1, 3]]},
    "edges": {"nodes": [[0, 1]], "costs": [[0, 10**18, 0, 0]]},
    "usage_limit": 7,
}  # fmt: skip

# An engine that reports what it has and then never returns.
STUCK = """
import os, signal, sys, time
from meshplan.cli import main
from meshplan.solver.contests import answers
search = answers.search
def stuck(task, report):
    if sys.argv[-1] == "600":
        search(task._replace(clock=task.clock.keeping_back(600)), report)
        os.kill(os.getpid(), signal.SIGINT)
    time.sleep(600)
answers.search = stuck
main()
"""


@pytest.fixture(autouse=True)
def files(tmp_path):
    with (tmp_path / "buffers").open("w", newline="") as file:
        rows = [(name, *row) for name, row in zip(IDS, NEEDS_A_GAP, strict=True)]
        csv.writer(file).writerows([("id", "lower", "upper", "size"), *rows])
    nodes = [{"id": n, "cost_cpu": cost, "cost_ram": size} for n, (cost, size) in NODES.items()]
    links = [{"source": source, "target": target} for source, target in LINKS]
    (tmp_path / "graph").write_text(json.dumps({"nodes": nodes, "edges": links}))
    (tmp_path / "sharding").write_text(json.dumps({"problem": SHARDING}))


def figures(result, *keys):
    return (result.status, *map(json.loads(result.out).get, keys))


def test_buffers_get_offsets_under_their_own_ids(run):
    result = run("plan", "buffers", "--answer", "out")
    assert (result.status, "Height 5 Status optimal" in result.words) == (0, True)
    rows = list(csv.DictReader(Path("out").read_text().splitlines()))
    assert [row["id"] for row in rows] == IDS
    assert max(int(row["offset"]) + int(row["size"]) for row in rows) == 5


def test_a_graph_gets_a_sequence_of_its_ids(run):
    result = run("plan", "graph", "--memory", 13, "--no-deep", "--answer", "out", "--json")
    assert figures(result, "status", "step_time_s", "gap", "peak_bytes") == (
        0,
        "optimal",
        16,
        0,
        13,
    )
    assert json.loads(Path("out").read_text()) == list("abcdebf")
    assert "0.000% more" in run("plan", "graph").out


def test_a_sharding_problem_keeps_its_exact_cost_and_takes_another_limit(run):
    result = run("plan", "sharding", "--answer", "out", "--json")
    assert figures(result, "step_time_s", "memory_budget_bytes") == (0, 2**53 + 9, 7)
    assert json.loads(Path("out").read_text()) == [1, 0]
    assert figures(run("plan", "sharding", "--memory", 12, "--json"), "peak_bytes") == (0, 12)
    assert figures(run("plan", "sharding", "--memory", 1, "--json"), "status") == (3, "infeasible")


@pytest.mark.parametrize(("file", "least"), [("buffers", 5), ("graph", 10)])
def test_a_refusal_gives_the_least_memory_and_writes_nothing(run, file, least):
    result = run("plan", file, "--memory", least - 1, "--answer", "out", "--json")
    assert figures(result, "min_memory_bytes", "min_memory_proved") == (3, least, True)
    assert f"It fits in {least} " in result.err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["buffers", "--devices", "h100"], "--devices does not apply"),
        (["sharding", "--server", "unused"], "--server does not apply"),
        (["graph", "-o", "out"], "Save its answer with --answer"),
        (["buffers", "--no-deep"], "--no-deep does not apply"),
        (["graph", "--time-limit", 0], "--time-limit is 0"),
        (["graph", "--seed", -1], "--seed is -1"),
        (["graph", "--answer", "graph"], "would overwrite an input"),
        ([MLP_FILE, "--answer", "out"], "--answer is for public problems"),
    ],
)
def test_a_flag_that_makes_no_sense_is_refused(run, arguments, message):
    result = run("plan", *arguments)
    assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [(["buffers", "--time-limit", "600"], 0), (["graph", "--memory=13", "--time-limit", "1"], 4)],
)
def test_ctrl_c_and_the_time_limit_end_a_stuck_engine_with_what_it_has(tmp_path, arguments, status):
    command = [sys.executable, "-c", STUCK, "plan", "--answer", "out", *arguments]
    assert subprocess.run(command, cwd=tmp_path, timeout=300).returncode == status
    assert (tmp_path / "out").exists() == (status == 0)
