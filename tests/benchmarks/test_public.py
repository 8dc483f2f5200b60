"""The rows say what the judge says, and the baselines solve the problems as they are stated."""

import json

import pytest
from ortools.sat.python import cp_model

from benchmarks import public
from benchmarks.baselines.plain_public import remat_model
from meshplan.solver.contests.checks import check_runs
from tests.solver.engines.test_sequence import least_cost, random_dag

JUDGE = """
import csv, json, sys
rows = list(csv.DictReader(open(sys.argv[3])))
print(json.dumps({"height": max(int(row["offset"]) + int(row["size"]) for row in rows)}))
"""


@pytest.fixture
def data(tmp_path):
    for folder in ("tools", "data/offsets"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "tools/judge.py").write_text(JUDGE)
    for name, size in (("A", 2**19), ("B", 2**19 + 1)):
        text = f"id,lower,upper,size\na,0,2,{size}\nb,1,3,{size}\n"
        (tmp_path / f"data/offsets/{name}.1048576.csv").write_text(text)
    return tmp_path / "data"


def test_a_row_is_met_only_with_an_answer(data):
    (packed,) = public.rows(data, ["offsets/A"], baseline=True)
    (refused,) = public.rows(data, ["offsets/B"])
    assert packed.result.startswith("1,048,576 in") and packed.baseline.startswith("1,048,576 ")
    assert refused.result.endswith("fits in 1,048,578")
    cells = [line.split(" | ") for line in public.table([packed, refused])]
    assert [row[3] for row in cells[2:]] == ["yes", "**no**"]


def test_a_rejected_answer_or_an_unknown_name_ends_the_run(data):
    (data.parent / "tools/judge.py").write_text("raise SystemExit('they overlap')")
    with pytest.raises(SystemExit, match="they overlap"):
        list(public.rows(data, ["offsets/A"]))
    with pytest.raises(SystemExit, match="no problem 'offsets/Z'"):
        list(public.rows(data, ["offsets/Z"]))


def test_the_recomputation_baseline_fits_and_can_be_the_cheapest():
    cheapest = 0
    for seed in range(16):
        graph, model, solver = random_dag(seed, 8), cp_model.CpModel(), cp_model.CpSolver()
        budget = check_runs(graph, range(8)).peak - 1
        answer = remat_model(model, graph, budget)
        solver.parameters.num_workers = 1
        if solver.solve(model) == cp_model.OPTIMAL:
            cost, peak = check_runs(graph, json.loads(answer(solver.value)))
            assert peak <= budget
            cheapest += cost == least_cost(graph, budget)
    assert cheapest >= 3
