"""What a worker makes of a solver that goes wrong, and of the plans that are stored already."""

import gzip
from concurrent.futures import ThreadPoolExecutor

import pytest

import meshplan
from meshplan.schemas.plan import Plan
from meshplan.service.db import tables
from meshplan.service.db.tables import PackedGraph
from meshplan.service.worker.runner import MAX_RUNS, JobRunner
from meshplan.solver.process.supervisor import SolverProcess
from tests.schemas.examples import mlp
from tests.service.running import eventually

CHILD = "tests.solver.process.scripted_child"


def submit(desk, script, limit_s=10, **arguments):
    graph = mlp().model_copy(update={"title": script})
    desk.store.add_graph("p", PackedGraph(graph.hash, gzip.compress(graph.to_bytes()), 1))
    return desk.ask(limit_s, graph=graph.hash, devices="h100:4", **arguments)


def run(desk, job):
    """With a solver that acts out the words of the graph's title."""
    limits = {"memory_cap_bytes": 2**28, "grace_s": 0.5}
    with SolverProcess(module=CHILD, **limits) as solver:
        JobRunner(desk.engine, desk.settings, solver, "w").run(desk.ticket(job))
    return desk.jobs.get("p", job.id)


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize(
    ("script", "state", "words"),
    [
        ("plan raise", "succeeded", "a bug). There may be a better plan"),
        ("plan hang", "succeeded", "was stopped. There may be a better plan"),
        ("swell hang", "failed", "memory cap"),
    ],
)
def test_a_solver_that_goes_wrong_leaves_its_best_plan_or_a_cause(desk, script, state, words):
    job = run(desk, submit(desk, script, 0.1 if script == "plan hang" else 600))
    assert job.state == state
    assert words in (job.error.detail if job.error else job.summary.warnings[-1])
    assert job.error or Plan.from_bytes(desk.store.plan("p", job.plan_id)).id == job.plan_id


@pytest.mark.parametrize(("kind", "end"), [("sqlite", "stop"), ("postgresql", "last death")])
def test_another_worker_goes_on_from_the_plan_that_progress_showed(desk, end):
    job = submit(desk, "return plan hang" if end == "stop" else "plan hang", 600)
    with SolverProcess(module=CHILD) as solver, ThreadPoolExecutor() as pool:
        first = JobRunner(desk.engine, desk.settings, solver, "first")
        running = pool.submit(first.run, desk.ticket(job))
        eventually(lambda: '"step_time_s":2.0' in (desk.row(job).progress or ""))
        first.stopping.set()
        running.result()
        assert desk.run(tables.plans.select()) == []
        desk.run(tables.jobs.update().values(runs=0 if end == "stop" else MAX_RUNS))
        JobRunner(desk.engine, desk.settings, solver, "second").run(desk.ticket(job))
    summary = desk.jobs.get("p", job.id).summary
    assert (summary.step_time_s, summary.interrupted) == (2.0, end != "stop")


def test_a_job_on_which_workers_keep_dying_is_not_retried_for_ever(desk):
    job = desk.ask()
    desk.run(tables.jobs.update().values(runs=MAX_RUNS))
    JobRunner(desk.engine, desk.settings, None, "w").run(desk.ticket(job))
    assert f"{MAX_RUNS} workers died" in desk.ask().error.detail


@pytest.mark.parametrize("script", ["slow", "always raise"])
def test_a_nearby_budget_is_never_worse_than_a_stored_plan_that_fits(desk, server, script):
    stored = server.client.plan(mlp(), "h100:4", "7GiB")
    desk.store.add_plan("p", stored)
    job = run(desk, submit(desk, script, memory="8GiB"))
    plan = Plan.from_bytes(desk.store.plan("p", job.plan_id))
    assert meshplan.verify(mlp(), plan).step_time_s == stored.summary.step_time_s < 2.0
    assert (plan.id, plan.request, plan.summary) == (job.plan_id, job.request, job.summary)
    # What was proved for less memory does not hold for more.
    assert (job.summary.status, job.summary.lower_bound_s) == ("feasible", 0)


def test_the_real_solver_takes_up_a_stored_plan(server):
    graph = mlp("warm start")
    tight = server.client.plan(graph, "h100:4", "6.25GiB").summary
    hurried = server.client.plan(graph, "h100:4", "6.3GiB", time_limit=1e-6)
    longer = server.client.plan(graph, "h100:4", "6.3GiB", time_limit=30).summary
    assert longer.step_time_s <= meshplan.verify(graph, hurried).step_time_s <= tight.step_time_s


@pytest.mark.parametrize(("cores", "workers", "share"), [(16, 2, 8), (16, 5, 3), (2, 4, 1)])
@pytest.mark.parametrize("kind", ["sqlite"])
def test_each_worker_gets_its_share_of_the_cores(desk, monkeypatch, cores, workers, share):
    class Witness:
        def solve(self, *task, workers, **rest):
            raise meshplan.InputError(f"{workers} threads")

    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores))
    settings = desk.with_settings(workers=workers).settings
    JobRunner(desk.engine, settings, Witness(), "w").run(desk.ticket(desk.ask()))
    assert desk.ask().error.detail == f"{share} threads"
