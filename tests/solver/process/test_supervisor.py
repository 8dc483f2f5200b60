import subprocess
import sys

import pytest
from rich.console import Console

from meshplan import InputError, Plan, SolverError, verify
from meshplan.report.page import report_page
from meshplan.report.text import render
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.process.child import Message, Task, read_messages, write_message
from meshplan.solver.process.spawning import spawn
from meshplan.solver.process.supervisor import MOST_DEATHS, MOST_STARTS, SolverProcess
from tests.schemas.examples import MLP_FILE, mlp
from tests.service.canned import canned_plan
from tests.solver.graphs import devices, random_graph, request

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
    answer = solver.solve(script("progress print"), REQUEST, workers=3, on_progress=seen.append)
    assert (answer.summary.status, answer.summary.interrupted) == ("optimal", False)
    assert answer.plan == canned_plan(REQUEST, "optimal")
    with pytest.raises(InputError, match="No such recipe here"):
        solver.solve(script("refuse"), REQUEST)
    answer = solver.solve(script("progress infeasible"), REQUEST, on_progress=seen.append)
    assert (answer.summary.status, answer.plan) == ("infeasible", None)
    assert [progress.gap for progress in seen] == [3, None]
    assert seen[0].elapsed_s == seen[1].elapsed_s  # The script puts its process id there.


def test_a_dead_solver_goes_on_from_the_best_plan_and_shows_no_step_back(solver):
    seen = []
    answer = solver.solve(script("recipe return plan die"), REQUEST, on_progress=seen.append)
    assert answer.plan == canned_plan(REQUEST, "optimal", step_time_s=2.0)
    assert [progress.step_time_s for progress in seen] == [9, 2, 2]


def test_a_solver_that_dies_before_any_plan_is_started_again(solver):
    seen = []
    with pytest.raises(SolverError, match="signal 9"):
        solver.solve(script("progress die"), REQUEST, on_progress=seen.append)
    assert len({progress.elapsed_s for progress in seen}) == MOST_DEATHS


@pytest.mark.parametrize(
    ("fault", "words"),
    [("die", "signal 9"), ("raise", "ZeroDivisionError: a bug"), ("swell hang", "memory cap")],
)
def test_a_lasting_fault_leaves_the_plan_that_was_shown_and_says_so(solver, fault, words):
    answer = solver.solve(script(f"plan {fault}"), REQUEST)
    saved = Plan.from_bytes(answer.plan.to_bytes())
    assert saved.summary == answer.summary and saved.id == answer.summary.plan_id
    assert (saved.summary.step_time_s, saved.summary.gap, saved.summary.interrupted) == (2, 0.25, 1)
    assert "cut short" in repr(saved)
    with pytest.warns(UserWarning, match=f"cut short.*{words}"):
        answer.require_plan()


@pytest.mark.parametrize("words", ["raise", "always plan raise"])
def test_a_fault_that_leaves_no_plan_is_an_error(solver, words):
    with pytest.raises(SolverError, match="ZeroDivisionError: a bug"):
        solver.solve(script(words), REQUEST)


def test_the_real_solver_loses_no_plan_that_it_showed():
    graph = random_graph(1, layers=6)
    asked = request(graph, devices(4, link=1e6))
    with SolverProcess() as solver:
        whole = solver.solve(graph.to_bytes(), asked).summary
        assert whole.step_time_s < min(recipe.step_time_s for recipe in whole.baselines)

        def stop_at_the_best(progress):
            if progress.step_time_s == pytest.approx(whole.step_time_s):
                raise KeyboardInterrupt

        kept = []
        with pytest.raises(KeyboardInterrupt):
            solver.solve(graph.to_bytes(), asked, on_progress=stop_at_the_best, on_best=kept.append)
        cut = solver.solve(graph.to_bytes(), asked, start=kept[-1], should_stop=lambda: True)
    assert verify(graph, cut.plan).step_time_s == pytest.approx(whole.step_time_s)
    assert cut.summary.interrupted
    terminal = Console(width=200, record=True)
    terminal.print(render(cut))
    assert "feasible (cut short)" in terminal.export_text()
    assert b"; the solve was cut short" in report_page(cut.plan)


def test_a_child_that_cannot_start_gets_more_tries_but_not_for_ever(caplog):
    with SolverProcess(module="absent") as solver, pytest.raises(SolverError, match="status 1"):
        solver.solve(script(""), REQUEST)
    assert MOST_DEATHS <= caplog.text.count("is started again") == MOST_STARTS - 1


def test_a_hung_solver_is_killed_at_the_deadline():
    request = REQUEST.model_copy(update={"time_limit_s": 0.1})
    with SolverProcess(module=CHILD, grace_s=0.1) as solver:
        answer = solver.solve(script("hang"), request)
    assert (answer.summary.status, answer.plan, answer.summary.interrupted) == ("unknown", None, 1)
    assert "overran its time limit" in answer.summary.warnings[0]


def test_a_busy_child_exits_when_its_input_closes():
    task = {
        "graph": script("progress hang"),
        "task": Task(request=REQUEST).model_dump_json().encode(),
    }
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
