import subprocess
import sys

import pytest

from meshplan import InputError, SolverError
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.process.child import Message, read_messages, write_message
from meshplan.solver.process.supervisor import SolverProcess, spawn
from tests.schemas.examples import MLP_FILE, mlp
from tests.service.canned import canned_plan

CHILD = "tests.solver.process.scripted_child"
REQUEST = resolve_request(mlp().hash, "h100")


def script(words):
    return mlp().model_copy(update={"title": words}).to_bytes()


@pytest.fixture(scope="module")
def solver():
    with SolverProcess(module=CHILD, memory_cap_bytes=2**28) as process:
        yield process


def test_one_warm_child_serves_solves_and_survives_bad_input(solver):
    seen = []
    answer = solver.solve(
        script("progress print plan"), REQUEST, workers=3, on_progress=seen.append
    )
    assert (answer.summary.status, answer.interrupted) == ("optimal", False)
    assert answer.plan == canned_plan(REQUEST, "optimal")
    with pytest.raises(InputError, match="No such recipe here"):
        solver.solve(script("refuse"), REQUEST)
    answer = solver.solve(script("progress infeasible"), REQUEST, on_progress=seen.append)
    assert (answer.summary.status, answer.plan) == ("infeasible", None)
    assert [progress.gap for progress in seen] == [3, None]
    assert seen[0].elapsed_s == seen[1].elapsed_s  # The script puts its process id there.


def test_a_start_reaches_the_solver_unless_it_is_damaged(solver):
    start = canned_plan(REQUEST, step_time_s=7.0)
    assert solver.solve(script(""), REQUEST, start_json=start.to_bytes()).plan == start
    assert solver.solve(script(""), REQUEST, start_json=b"{").summary.status == "optimal"


@pytest.mark.parametrize(
    ("fault", "words"),
    [("die", "signal 9"), ("raise", "ZeroDivisionError: a bug"), ("swell hang", "memory cap")],
)
def test_a_fault_leaves_the_best_plan_or_a_clear_error(solver, fault, words):
    answer = solver.solve(script(f"plan {fault}"), REQUEST)
    assert answer.interrupted
    assert answer.plan.id == answer.summary.plan_id == canned_plan(REQUEST, step_time_s=2.0).id
    assert words in answer.summary.warnings[-1]
    with pytest.raises(SolverError, match=words):
        solver.solve(script(fault), REQUEST)


def test_a_solve_can_be_stopped(solver):
    seen = []
    answer = solver.solve(
        script("plan progress hang"), REQUEST, on_progress=seen.append, should_stop=lambda: seen
    )
    assert (answer.summary.step_time_s, answer.interrupted) == (2.0, True)


def test_a_hung_solver_is_killed_at_the_deadline():
    request = REQUEST.model_copy(update={"time_limit_s": 0.1})
    with SolverProcess(module=CHILD, grace_s=0.1) as solver:
        answer = solver.solve(script("hang"), request)
    assert (answer.summary.status, answer.plan, answer.interrupted) == ("unknown", None, True)
    assert "overran its time limit" in answer.summary.warnings[0]


def test_a_busy_child_exits_when_its_input_closes():
    task = {"graph": script("progress hang"), "workers": b"1", "began": b"0"}
    task["request"] = REQUEST.to_bytes()
    with spawn(CHILD, stdout=subprocess.PIPE) as child:
        for kind, payload in task.items():
            write_message(child.stdin, Message(kind, payload))
        replies = read_messages(child.stdout)
        assert [next(replies).kind, next(replies).kind] == ["ready", "progress"]
        child.stdin.close()
        assert child.wait(60) == 0


def test_a_script_needs_no_main_guard_and_never_loads_the_solver(tmp_path):
    (tmp_path / "train.py").write_text(
        "import sys, meshplan\n"
        "print('top')\n"
        f"graph = meshplan.Graph.load({str(MLP_FILE)!r})\n"
        "plan = meshplan.plan(graph, devices='h100:4', memory='8GiB', time_limit=30)\n"
        "print(meshplan.verify(graph, plan).peak_bytes <= 8 * 2**30, 'ortools' in sys.modules)\n"
    )
    output = subprocess.check_output([sys.executable, "train.py"], cwd=tmp_path, text=True)
    assert output == "top\nTrue False\n"
