"""Migrations, backups, and databases that fail."""

import gzip
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from meshplan import InputError, MeshplanError, verify
from meshplan.service.db import tables
from meshplan.service.db.backup import TABLES, back_up, restore
from meshplan.service.db.connections import connect
from meshplan.service.db.migrations import migrate, opened, upgrade_tables
from meshplan.service.db.tokens import Tokens
from meshplan.service.jobs.liveness import SILENT_SWEEPS, Sweeper
from meshplan.service.settings import Settings
from tests.schemas.examples import mlp
from tests.service.desk import Desk
from tests.service.running import Server

# Written by release 0.1.0, and killed with three jobs ended, one running and one queued.
RELEASED = Path(__file__).with_name("released.sqlite.gz")


def test_processes_that_start_at_once_make_the_tables_that_the_code_uses(databases, kind):
    settings = Settings(database=databases.empty(kind))
    with ThreadPoolExecutor() as pool:
        list(pool.map(migrate, [settings] * 3))
    ours = {"include_name": lambda name, kind, _: kind != "table" or name in tables.metadata.tables}
    with opened(settings) as engine, engine.connect() as connection:
        context = MigrationContext.configure(connection, opts=ours)
        assert compare_metadata(context, tables.metadata) == []


def test_postgresql_keeps_no_query_plan_from_when_a_table_was_small(databases):
    settings = Settings(database=databases.migrated("postgresql"))
    with opened(settings) as engine, engine.connect() as link:
        for _ in range(20):
            link.execute(tables.jobs.select().filter_by(project="p", cache_key="k"))
        assert link.scalar(sa.text("SELECT count(*) FROM pg_prepared_statements")) == 0


@pytest.mark.parametrize("revision", ["9999", "0002"])
def test_a_database_of_an_unknown_revision_is_refused_untouched(desk, revision):
    desk.run(sa.text(f"UPDATE alembic_version SET version_num = '{revision}'"))
    desk.run(sa.text("DROP TABLE tallies"))
    before = sa.inspect(desk.engine).get_table_names()
    with pytest.raises(InputError, match="newer meshplan"):
        migrate(desk.settings)
    assert sa.inspect(desk.engine).get_table_names() == before
    assert desk.run(sa.text("SELECT * FROM alembic_version")) == [(revision,)]


def test_a_file_that_is_no_database_is_refused_untouched(tmp_path):
    file = tmp_path / "meshplan.sqlite"
    file.write_text("Someone's notes. " * 100)
    with pytest.raises(InputError, match="not a database"):
        migrate(Settings(data=tmp_path))
    assert file.read_text() == "Someone's notes. " * 100


def test_a_released_database_keeps_every_row_and_its_open_jobs_end(tmp_path):
    def rows(table):
        with closing(sqlite3.connect(file)) as database:
            database.row_factory = sqlite3.Row
            return [dict(row) for row in database.execute(f"SELECT * FROM {table} ORDER BY 2")]

    file = tmp_path / "meshplan.sqlite"
    file.write_bytes(gzip.decompress(RELEASED.read_bytes()))
    before = {table: rows(table) for table in ("graphs", "plans", "jobs")}
    migrate(Settings(data=tmp_path))
    with opened(Settings(data=tmp_path)) as engine, engine.connect() as connection:
        for name, old in before.items():
            columns = tables.metadata.tables[name].c[tuple(old[0])]
            found = connection.execute(sa.select(*columns).order_by(sa.text("2"))).mappings()
            assert found.all() == old
    assert file.stat().st_mode & 0o77 == 0
    (queued,) = (row for row in before["jobs"] if row["state"] == "queued")

    with Server(tmp_path, heartbeat_s=0.2, keep_jobs_s=1e12, keep_unused_s=1e12) as server:
        (plan,) = before["plans"]
        assert server.http.get(f"/v1/plans/{plan['id']}").content == gzip.decompress(
            plan["content"]
        )
        assert [found.plan_id for found in server.client.list_plans(plan["graph_hash"])] == [
            plan["id"]
        ]
        was_open = {row["id"] for row in before["jobs"] if row["finished_at_s"] is None}
        jobs = {job.id: server.await_end(job) for job in server.client.list_jobs()}
        assert (len(jobs), len(was_open)) == (5, 2)
        for job in map(jobs.get, was_open):
            graph = server.client.get_graph(job.request.graph_hash)
            verify(graph, server.client.get_plan(job.plan_id))
    # It ran from the workflow that the release had queued, and needed no new one.
    assert queued["ticket"] in {row["ticket"] for row in rows("jobs")}


def test_only_a_start_upgrades_a_database_and_its_old_backup_restores(databases, kind, tmp_path):
    def revision():
        return live.run(sa.text("SELECT * FROM alembic_version"))[0][0]

    (tmp_path / "released").write_bytes(gzip.decompress(RELEASED.read_bytes()))
    settings = Settings(database=databases.empty(kind))
    live = Desk(connect(settings), settings)
    upgrade_tables(live.engine, "live", "0003")
    with closing(sqlite3.connect(tmp_path / "released")) as released:
        for name in ("graphs", "plans", "jobs"):
            rows = released.execute(f"SELECT * FROM {name}")
            table = sa.table(name, *(sa.column(column[0]) for column in rows.description))
            live.run(table.insert().values(rows.fetchall()))
    live.run(sa.text("UPDATE jobs SET request = '{}' WHERE state = 'queued'"))

    back_up(settings, tmp_path / "backup")
    with pytest.raises(InputError, match="not empty"):
        restore(settings, tmp_path / "backup")
    with opened(settings) as engine:
        assert Tokens(engine).all() == []
    assert revision() == "0003"

    migrate(settings)
    assert revision() != "0003"
    other = Settings(database=databases.migrated(kind))
    restore(other, tmp_path / "backup")
    with opened(other) as engine:
        pages = [desk.jobs.page("default", None, 9, None) for desk in (live, Desk(engine, other))]
    live.engine.dispose()
    assert pages[0] == pages[1] and len(pages[0].jobs) == 4  # The damaged one is dropped.


def test_a_backup_restores_whole_into_the_other_kind_of_database(desk, databases, kind, tmp_path):
    def contents(desk):
        return [set(desk.run(table.select())) for table in TABLES]

    cached, queued = desk.finish(desk.ask(), "optimal"), desk.ask(devices="a100")
    Tokens(desk.engine).create("p")
    times = {"created_at_s": 1.0, "used_at_s": 1.0, "size_bytes": 4}
    desk.run(
        tables.questions.insert().values(project="p", id="q", asked="{}", course="{}", **times)
    )
    file = tmp_path / "backup"
    counts = back_up(desk.settings, file)
    assert all(counts.values())
    with pytest.raises(InputError, match="overwrites nothing"):
        back_up(desk.settings, file)
    with pytest.raises(InputError, match="not empty"):
        restore(desk.settings, file)

    other = Settings(database=databases.migrated("postgresql" if kind == "sqlite" else "sqlite"))
    (tmp_path / "cut").write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(MeshplanError, match="damaged"):
        restore(other, tmp_path / "cut")
    assert restore(other, file) == counts
    with opened(other) as engine:
        if kind == "sqlite":  # PostgreSQL's planner must know of the restored rows at once.
            known = sa.text("SELECT reltuples FROM pg_class WHERE relname = 'jobs'")
            with engine.connect() as link:
                assert link.scalar(known) == counts["jobs"]
        restored, sweeper = Desk(engine, other), Sweeper(engine, other)
        assert contents(restored) == contents(desk)
        assert restored.ask() == cached and restored.store.plan("p", cached.plan_id)
        for _ in range(SILENT_SWEEPS + 1):
            sweeper.sweep()
        assert restored.queue() == [restored.ticket(queued).id]


@pytest.mark.parametrize("kind", ["sqlite"])
def test_with_no_room_to_write_it_refuses_new_work_and_serves_its_cache(server):
    plan = server.client.plan(mlp("before the disk filled"), "h100:4")
    api = psutil.Process(server.process.pid)
    usual = api.rlimit(psutil.RLIMIT_FSIZE)
    api.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
    try:
        refusal = server.http.post("/v1/graphs", content=mlp("no room").to_bytes())
        assert server.client.plan(mlp("before the disk filled"), "h100:4") == plan
    finally:
        api.rlimit(psutil.RLIMIT_FSIZE, usual)
    assert (refusal.status_code, "disk is full" in refusal.json()["detail"]) == (503, True)
    verify(mlp("no room"), server.client.plan(mlp("no room"), "h100:4"))


@pytest.mark.parametrize("kind", ["postgresql"])
def test_a_plan_waits_for_room(server):
    with opened(Settings(database=server.place)) as engine:
        run = Desk(engine, Settings()).run
        run(sa.text("CREATE SEQUENCE tries"))
        body = "BEGIN IF nextval('tries') < 3 THEN RAISE disk_full; END IF; RETURN NULL; END"
        run(sa.text(f"CREATE FUNCTION no_room() RETURNS trigger AS $${body}$$ LANGUAGE plpgsql"))
        run(sa.text("CREATE TRIGGER no_room BEFORE INSERT ON plans EXECUTE FUNCTION no_room()"))
        job = server.await_end(server.submit(mlp("no room")))
        assert run(sa.text("SELECT last_value FROM tries")) == [(3,)]
    verify(mlp("no room"), server.client.get_plan(job.plan_id))


@pytest.mark.parametrize("kind", ["postgresql"])
def test_without_its_database_it_is_alive_but_not_ready(inside, databases):
    api = inside()
    databases.postgresql().crash()
    try:
        replies = [api.get(path) for path in ("/healthz", "/readyz", "/v1/jobs", "/metrics")]
    finally:
        databases.postgresql().start()
    assert [reply.status_code for reply in replies] == [200, 503, 503, 200]
    assert replies[2].headers["Retry-After"] and "meshplan_database_up 0" in replies[3].text
    assert api.get("/readyz").status_code == 200
