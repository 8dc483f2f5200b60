"""A damaged row costs only its own job, and a damaged database says so."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from meshplan import InputError
from meshplan.schemas.job import JobList
from meshplan.schemas.summary import Progress
from meshplan.service.db import integrity, tables
from meshplan.service.db.migrations import migrate
from meshplan.service.settings import Settings

PAGE_BYTES = 4096


def damage(desk, table, row_id, column, old, new):
    """Replaces bytes in a text, past the checks of the database and of our types."""
    if desk.engine.dialect.name == "sqlite":
        raw, text = f"CAST({column} AS BLOB)", "CAST(:raw AS TEXT)"
    else:
        raw, text = f"convert_to({column}, 'UTF8')", "CAST(CAST(:raw AS bytea) AS text)"
        desk.run(sa.text("DROP CAST IF EXISTS (bytea AS text)"))
        desk.run(sa.text("CREATE CAST (bytea AS text) WITHOUT FUNCTION"))
    ((stored,),) = desk.run(sa.text(f"SELECT {raw} FROM {table} WHERE id = '{row_id}'"))
    assert old in stored
    update = sa.text(f"UPDATE {table} SET {column} = {text} WHERE id = '{row_id}'")
    desk.run(update.bindparams(raw=stored.replace(old, new, 1)))


def listed(api):
    assert [api.get(page).status_code for page in ("/", "/ui/jobs", "/v1/plans")] == [200] * 3
    return JobList.from_bytes(api.get("/v1/jobs").content).jobs


def checkpointed_file(desk):
    desk.run(sa.text("PRAGMA wal_checkpoint(TRUNCATE)"))
    desk.engine.dispose()
    return Path(desk.engine.url.database)


def test_an_ended_job_that_is_damaged_is_dropped_alone_and_solved_again(inside):
    api = inside()
    desk = api.desk
    other = desk.finish(desk.ask(project="default", devices="a100"), "optimal")
    for column, old, new in [
        ("summary", b"{", b"["),
        ("summary", b'"step_time_s":1', b'"step_time_s":7'),
        ("request", b"h100", b"h\xff00"),
        ("state", b"succeeded", b"succeedfd"),
        ("plan_id", b"", b"0"),
    ]:
        job = desk.ask(project="default")
        assert job.state == "queued"
        desk.finish(job, "optimal")
        damage(desk, "jobs", job.id, column, old, new)
        assert listed(api) == (other,)
        assert api.get(f"/v1/jobs/{job.id}").status_code == 404
    damage(desk, "plans", other.plan_id, "summary", b"{", b"\xff")
    assert listed(api) == (other,) and api.get(f"/v1/plans/{other.plan_id}").status_code == 200


def test_no_worker_takes_a_damaged_request_and_a_job_outlasts_damaged_progress(desk):
    job = desk.ask(memory="1000B")
    damage(desk, "jobs", job.id, "request", b'bytes":1000,', b'bytes":9000,')
    assert desk.claim(job) is None
    assert desk.run(tables.jobs.select()) == []

    job = desk.ask()
    desk.claims.report(claim := desk.claim(job), Progress(elapsed_s=1))
    damage(desk, "jobs", job.id, "progress", b"{", b"[")
    assert desk.jobs.get("p", job.id).progress is None
    assert desk.finish(job, "optimal", claim=claim).state == "succeeded"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_row_that_differs_from_its_index_can_still_be_dropped(desk):
    job = desk.finish(desk.ask(), "optimal")
    ticket, file = desk.ticket(job).id.encode(), checkpointed_file(desk)
    content = file.read_bytes()
    file.write_bytes(content.replace(b"succeeded" + ticket, b"succeedfd" + ticket))
    assert file.read_bytes() != content
    assert not integrity.Integrity(desk.engine).is_damaged
    assert desk.ask().state == "queued"
    assert job.id not in {row.id for row in desk.run(tables.jobs.select())}


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("name", ["plans", "jobs_by_age", "workflow_status"])
def test_with_a_zeroed_page_it_is_not_ready_and_names_the_cure(inside, monkeypatch, name):
    monkeypatch.setattr(integrity, "CHECKING_SHARE", 1)
    api = inside()
    assert api.get("/readyz").status_code == 200
    ((page,),) = api.desk.run(sa.text(f"SELECT rootpage FROM sqlite_master WHERE name = '{name}'"))
    with checkpointed_file(api.desk).open("r+b") as file:
        file.seek((page - 1) * PAGE_BYTES)
        file.write(bytes(PAGE_BYTES))
    api.service.integrity.check()
    replies = [api.get("/readyz"), inside().get("/readyz")]
    for reply in replies + [api.get("/v1/jobs")] * (name == "jobs_by_age"):
        assert (reply.status_code, "meshplan restore" in reply.text) == (503, True)


@pytest.mark.parametrize("kind", ["sqlite"])
@pytest.mark.parametrize("size_bytes", [0, 1, 3 * PAGE_BYTES])
def test_a_database_that_is_cut_off_is_refused_untouched(desk, size_bytes):
    file = checkpointed_file(desk)
    file.write_bytes(rest := file.read_bytes()[:size_bytes])
    with pytest.raises(InputError, match="meshplan restore"):
        migrate(desk.settings)
    assert file.read_bytes() == rest


@pytest.mark.parametrize("name", ["a%20b", "q?x #é"])
def test_any_folder_holds_the_data_for_its_owner_alone(tmp_path, name):
    migrate(Settings(data=tmp_path / name))
    file = tmp_path / name / "meshplan.sqlite"
    assert sorted(tmp_path.rglob("*")) == [file.parent, file]
    with closing(sqlite3.connect(file)) as database:
        assert database.execute("SELECT * FROM workflow_status").fetchall() == []
        assert {path.stat().st_mode & 0o77 for path in tmp_path.rglob("*")} == {0}
