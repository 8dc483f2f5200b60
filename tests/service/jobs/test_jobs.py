"""The cache and the states of jobs, on a real database, with the test playing the worker."""

import gzip
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from meshplan import Plan
from meshplan.schemas.request import Options
from meshplan.schemas.summary import Progress
from meshplan.service.db import cache, tables
from meshplan.service.db.expiry import expire
from meshplan.service.db.queue import Queue
from meshplan.service.jobs.liveness import SILENT_SWEEPS, Sweeper, beat
from meshplan.service.problems import ProblemError, problem
from meshplan.service.settings import DAY_S
from tests.service.desk import HASH


def starting_plan_id(desk, job):
    start = desk.store.best_plan("p", job.request)
    return start and Plan.from_bytes(start).id


def test_submissions_that_race_with_each_other_and_with_the_end_share_one_job(desk):
    with ThreadPoolExecutor(16) as pool:
        asked = [pool.submit(desk.ask) for _ in range(100)]
        desk.finish(asked[0].result(), "feasible")
    assert len({future.result().id for future in asked}) == 1
    assert len(desk.queue()) == 1


def test_a_result_answers_its_own_limit_or_less_and_starts_a_longer_solve(desk):
    first = desk.finish(desk.ask(10), "feasible")
    assert desk.ask(10) == desk.ask(3) == first
    longer = desk.ask(20)
    assert longer.state == "queued"
    claim = desk.claim(longer)
    assert not desk.claims.answer_from_cache(claim)
    assert starting_plan_id(desk, longer) == first.plan_id
    desk.finish(longer, "optimal", claim=claim)
    assert [desk.ask(limit_s).id for limit_s in (3, 10, 15)] == [first.id, first.id, longer.id]


@pytest.mark.parametrize("status", ["optimal", "infeasible"])
def test_a_proof_answers_any_limit(desk, status):
    first = desk.finish(desk.ask(10), status)
    assert desk.ask(1000) == first


def test_unknown_is_never_cached(desk):
    first = desk.finish(desk.ask(), "unknown")
    assert (first.state, desk.ask().state) == ("succeeded", "queued")


def test_a_plan_that_was_cut_short_answers_only_its_own_limit_but_for_good(desk):
    first = desk.finish(desk.ask(10), "feasible", interrupted=True)
    expire(desk.engine, desk.settings, time.time() + 8 * DAY_S)
    assert desk.with_settings(remember_failure_s=0).ask(10) == first
    again = desk.ask(9)
    assert again.state == "queued"
    assert starting_plan_id(desk, again) == first.plan_id


def test_a_failure_is_remembered_until_it_expires(desk):
    job = desk.ask()
    desk.claims.fail(desk.claim(job), problem("solver-failed", "It crashed."))
    assert desk.ask().error.detail == "It crashed."
    assert desk.with_settings(remember_failure_s=0).ask().state == "queued"


def test_the_key_holds_project_devices_budget_options_and_planner(desk, monkeypatch):
    first = desk.finish(desk.ask(), "optimal")
    assert desk.ask(devices="H100:1x1") == first
    others = [
        desk.ask(project="q"),
        desk.ask(devices="h100:2"),
        desk.ask(memory="1GiB"),
        desk.ask(options=Options(accumulate=2)),
    ]
    monkeypatch.setattr(cache, "PLANNER_VERSION", "next")
    assert {job.state for job in [*others, desk.ask()]} == {"queued"}


def test_a_job_looks_in_the_cache_again_when_it_starts(desk):
    short, long = desk.ask(10), desk.ask(20)
    proved = desk.finish(short, "optimal")
    assert desk.claims.answer_from_cache(desk.claim(long))
    assert desk.jobs.get("p", long.id).plan_id == proved.plan_id
    assert desk.ask(20).id == long.id


def test_a_shared_job_runs_once_at_the_highest_priority(desk):
    other, job = desk.ask(1, priority=3), desk.ask(2)
    old_ticket = desk.ticket(job)
    assert desk.ask(2, priority=5).id == job.id
    assert desk.ask(2, priority=-5).priority == 5
    assert desk.queue() == [desk.ticket(job).id, desk.ticket(other).id]
    assert desk.claims.claim(old_ticket, "w") is None


def test_a_cancelled_job_stays_cancelled_and_is_not_shared(desk):
    job = desk.ask()
    claim = desk.claim(job)
    assert desk.claims.report(claim, Progress(elapsed_s=1))
    desk.jobs.cancel("p", job.id)
    assert not desk.claims.report(claim, Progress(elapsed_s=2))
    assert desk.finish(job, "optimal", claim=claim).state == "cancelled"
    assert desk.claim(job) is None
    assert desk.ask().id != job.id


def test_a_solve_starts_from_the_best_plan_that_fits_its_budget(desk):
    slow, fast = (
        desk.finish(desk.ask(memory=f"{size}B"), "optimal", step_time_s=time_s, peak_bytes=size - 5)
        for size, time_s in ((100, 2.0), (200, 1.0))
    )
    starts = [starting_plan_id(desk, desk.ask(memory=f"{size}B")) for size in (94, 95, 194, 195)]
    assert starts == [None, slow.plan_id, slow.plan_id, fast.plan_id]
    assert starting_plan_id(desk, desk.ask(options=Options(accumulate=2))) is None


def test_a_silent_workers_job_is_taken_over_and_it_cannot_finish_that(desk):
    sweeper = Sweeper(desk.engine, desk.settings)
    lost, kept, waiting = desk.ask(1), desk.ask(2), desk.ask(3)
    lapsed, ticket = desk.claim(lost, "silent"), desk.ticket(waiting)
    desk.claim(kept, "alive")
    beat(desk.engine, "silent")
    for sweep in range(2 * SILENT_SWEEPS + 2):
        assert desk.row(lost).state == ("queued" if sweep > SILENT_SWEEPS else "running")
        beat(desk.engine, "alive")
        sweeper.sweep()
    assert (desk.row(kept).state, desk.ticket(waiting)) == ("running", ticket)
    assert [row.id for row in desk.run(tables.workers.select())] == ["alive"]
    assert desk.queue()[0] == desk.ticket(lost).id

    current = desk.claim(lost, "new")
    assert desk.finish(lost, "optimal", claim=lapsed).state == "running"
    desk.claims.release(current)
    assert desk.claim(lost).row.runs == current.row.runs == 2


def test_a_queued_job_whose_ticket_is_lost_gets_another(desk):
    job, sweeper = desk.ask(), Sweeper(desk.engine, desk.settings)
    Queue(desk.engine).withdraw(desk.ticket(job).id)
    assert desk.queue() == []
    for _ in range(SILENT_SWEEPS + 1):
        sweeper.sweep()
    assert desk.queue() == [desk.ticket(job).id]


@pytest.mark.parametrize("damage", ["flipped", "another plan", "lost"])
def test_a_damaged_plan_is_an_error_and_then_a_new_solve(desk, damage):
    job, other = (desk.finish(desk.ask(devices=name), "optimal") for name in ("h100", "a100"))
    content = bytearray(desk.store.plan("p", job.plan_id))
    assert gzip.decompress(content)
    content[len(content) // 2] ^= 1
    (row,) = desk.run(tables.plans.select().filter_by(id=other.plan_id))
    statement = {
        "flipped": tables.plans.update().values(content=bytes(content)),
        "another plan": tables.plans.update().values(content=row.content, checksum=row.checksum),
        "lost": tables.plans.delete(),
    }[damage]
    desk.run(statement.filter_by(id=job.plan_id))
    with pytest.raises(ProblemError, match=r"was damaged.* for a new solve"):
        desk.store.plan("p", job.plan_id)
    again = desk.ask()
    assert (again.state, starting_plan_id(desk, again)) == ("queued", None)
    assert desk.ask(devices="a100") == other


def test_what_is_old_and_unused_expires_and_nothing_else(desk):
    def left_after(days):
        expire(desk.engine, desk.settings, time.time() + days * DAY_S)
        names = (tables.jobs.c.id, tables.plans.c.id, tables.graphs.c.hash)
        return {row[0] for name in names for row in desk.run(sa.select(name))}

    cached, cancelled = desk.finish(desk.ask(), "optimal"), desk.ask(devices="a100")
    desk.jobs.cancel("p", cancelled.id)
    queued = desk.ask(graph="1" * 64)
    always = {queued.id, "1" * 64}
    assert left_after(6) == always | {cached.id, cached.plan_id, HASH, cancelled.id}
    assert left_after(8) == always | {cached.id, cached.plan_id, HASH}

    for table in (tables.jobs, tables.plans, tables.graphs):
        desk.run(table.update().values(used_at_s=time.time() - 29 * DAY_S))
    assert desk.ask() == cached  # A hit renews the job, and the job keeps its plan.
    assert left_after(29) == always | {cached.id, cached.plan_id, HASH}
    assert left_after(31) == always
    assert desk.tickets() == [desk.ticket(queued).id]
    assert desk.queue() == [desk.ticket(queued).id]
