"""The cache and the states of jobs, on a real database, with the test playing the worker."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from meshplan import InputError
from meshplan.schemas.request import Options
from meshplan.schemas.summary import Progress
from meshplan.service import cache, tables
from meshplan.service.database import connect, migrate
from meshplan.service.intake import PackedGraph
from meshplan.service.jobs import Jobs
from meshplan.service.liveness import SILENT_SWEEPS, Liveness
from meshplan.service.problems import problem
from meshplan.service.queue import Ticket
from meshplan.service.settings import Settings
from meshplan.service.store import Store
from meshplan.simulator.resolve import resolve_request
from meshplan.solver.supervisor import SupervisedAnswer
from tests.service.canned import canned_plan, canned_summary

HASH = "0" * 64


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    migrate(Settings(data=folder))
    return folder


@pytest.fixture
def settings(empty_database, tmp_path):
    return Settings(data=shutil.copytree(empty_database, tmp_path / "data"))


@pytest.fixture
def engine(settings):
    engine = connect(settings)
    yield engine
    engine.dispose()


class Desk:
    def __init__(self, engine, remember_failure_s=600):
        self.engine = engine
        self.jobs = Jobs(engine, remember_failure_s)

    def ask(self, limit_s=10, priority=0, project="p", devices="h100", **arguments):
        request = resolve_request(HASH, devices, time_limit_s=limit_s, **arguments)
        return self.jobs.submit(project, request, priority)

    def ticket(self, job):
        with self.engine.connect() as connection:
            row = connection.execute(tables.jobs.select().filter_by(id=job.id)).one()
        return Ticket(row.project, row.id, row.ticket)

    def claim(self, job, worker="w"):
        return self.jobs.claim(self.ticket(job), worker)

    def finish(self, job, status, interrupted=False, claim=None):
        plan = canned_plan(job.request, status) if status in ("optimal", "feasible") else None
        summary = plan.summary if plan else canned_summary(job.request, status)
        self.jobs.succeed(claim or self.claim(job), SupervisedAnswer(summary, plan, interrupted))
        return self.jobs.get("p", job.id)

    def queue(self):
        """Tickets in the order in which DBOS hands them out."""
        query = "SELECT workflow_uuid FROM workflow_status ORDER BY priority, created_at"
        with self.engine.connect() as connection:
            return list(connection.scalars(sa.text(query)))


@pytest.fixture
def desk(engine):
    return Desk(engine)


def test_submissions_that_race_with_each_other_and_with_the_end_share_one_job(desk):
    with ThreadPoolExecutor(16) as pool:
        asked = [pool.submit(desk.ask) for _ in range(200)]
        desk.finish(asked[0].result(), "feasible")
    assert len({future.result().id for future in asked}) == 1
    assert len(desk.queue()) == 1


def test_a_result_answers_its_own_limit_or_less_and_starts_a_longer_solve(desk):
    first = desk.finish(desk.ask(10), "feasible")
    assert desk.ask(10) == desk.ask(3) == first
    longer = desk.ask(20)
    assert longer.state == "queued"
    claim = desk.claim(longer)
    assert not desk.jobs.answer_from_cache(claim)
    assert desk.jobs.starting_plan_id(claim) == first.plan_id
    desk.finish(longer, "optimal", claim=claim)
    assert [desk.ask(limit_s).id for limit_s in (3, 10, 15)] == [first.id, first.id, longer.id]


@pytest.mark.parametrize("status", ["optimal", "infeasible"])
def test_a_proof_answers_any_limit(desk, status):
    first = desk.finish(desk.ask(10), status)
    assert desk.ask(1000) == first


def test_unknown_is_never_cached(desk):
    first = desk.finish(desk.ask(), "unknown")
    assert (first.state, desk.ask().state) == ("succeeded", "queued")


def test_an_interrupted_solve_answers_nothing_but_starts_the_next(desk):
    first = desk.finish(desk.ask(), "feasible", interrupted=True)
    again = desk.ask()
    assert again.state == "queued"
    assert desk.jobs.starting_plan_id(desk.claim(again)) == first.plan_id


def test_a_failure_is_remembered_until_it_expires(desk, engine):
    job = desk.ask()
    desk.jobs.fail(desk.claim(job), problem("solver-failed", "It crashed."))
    assert desk.ask().error.detail == "It crashed."
    assert Desk(engine, remember_failure_s=0).ask().state == "queued"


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
    assert desk.jobs.answer_from_cache(desk.claim(long))
    assert desk.jobs.get("p", long.id).plan_id == proved.plan_id
    assert desk.ask(20).id == long.id


def test_a_shared_job_runs_once_at_the_highest_priority(desk):
    other, job = desk.ask(1, priority=3), desk.ask(2)
    old_ticket = desk.ticket(job)
    assert desk.ask(2, priority=5).id == job.id
    assert desk.ask(2, priority=-5).priority == 5
    assert desk.queue() == [desk.ticket(job).id, desk.ticket(other).id, old_ticket.id]
    assert desk.jobs.claim(old_ticket, "w") is None


def test_a_cancelled_job_stays_cancelled_and_is_not_shared(desk):
    job = desk.ask()
    claim = desk.claim(job)
    assert desk.jobs.report(claim, Progress(elapsed_s=1))
    desk.jobs.cancel("p", job.id)
    assert not desk.jobs.report(claim, Progress(elapsed_s=2))
    assert desk.finish(job, "optimal", claim=claim).state == "cancelled"
    assert desk.claim(job) is None
    assert desk.ask().id != job.id


def test_a_worker_that_was_replaced_cannot_finish_the_job(desk):
    job = desk.ask()
    lapsed, current = desk.claim(job, "slow"), desk.claim(job, "new")
    assert desk.finish(job, "optimal", claim=lapsed).state == "running"
    desk.jobs.release(current)
    assert desk.claim(job).runs == current.runs == 2


def test_projects_do_not_see_each_other(desk, engine):
    store, job = Store(engine), desk.ask()
    plan = canned_plan(job.request)
    store.add_graph("p", PackedGraph(HASH, b"graph"))
    store.add_plan("p", plan)
    assert store.graph("p", HASH) and store.plan("p", plan.id)
    assert not (store.has_graph("q", HASH) or store.graph("q", HASH) or store.plan("q", plan.id))
    assert desk.jobs.cancel("q", job.id) is None
    assert desk.jobs.get("p", job.id).state == "queued"


def test_only_a_silent_worker_is_taken_for_dead(engine):
    watcher, alive, silent = (Liveness(engine, name) for name in ("watcher", "alive", "silent"))
    dead = []
    silent.beat()
    for sweep in range(3 * SILENT_SWEEPS):
        assert dead == (["silent"] if sweep > SILENT_SWEEPS else [])
        alive.beat()
        watcher.sweep(dead.append)


def test_the_migrations_make_the_tables_that_the_code_uses(engine):
    ours = {"include_name": lambda name, kind, _: kind != "table" or name in tables.metadata.tables}
    with engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=ours)
        assert compare_metadata(context, tables.metadata) == []


def test_a_newer_database_is_refused(settings, engine):
    with engine.begin() as transaction:
        transaction.execute(sa.text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(InputError, match="newer meshplan"):
        migrate(settings)


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    file = tmp_path / "meshplan.sqlite"
    file.write_text("Someone's notes. " * 100)
    with pytest.raises(InputError, match="not a database"):
        migrate(Settings(data=tmp_path))
    assert file.read_text() == "Someone's notes. " * 100
