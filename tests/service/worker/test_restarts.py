"""An accepted job, a cached plan and a waiting client outlive the processes that held them."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from meshplan.schemas.job import JobRequest
from meshplan.service.db import tables
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from tests.schemas.examples import mlp
from tests.service.running import Server, eventually, is_gone


@pytest.mark.parametrize("kind", ["postgresql"])
@pytest.mark.thorough
def test_jobs_and_clients_outlast_a_kill_and_sigterm_drains(database, tmp_path):
    asked, updates = JobRequest(graph=mlp("running"), devices="h100:4", time_limit_s=600), []
    with Server(database) as old, ThreadPoolExecutor() as pool, (tmp_path / "log").open("w") as log:
        cached = old.await_end(old.submit(mlp("cached")))
        plan = old.client.get_plan(cached.plan_id)
        with old.frozen_solver():
            waiter = pool.submit(old.client.solve, asked, updates.append)
            eventually(lambda: updates and updates[-1].state == "running")
            queued = old.submit(mlp("queued"))
            family = old.descendants()
            old.process.kill()
            eventually(lambda: all(map(is_gone, family)))

        with Server(database, port=old.port, log=log, drain_s=600) as new:
            assert new.submit(mlp("cached")) == cached
            assert new.client.get_plan(cached.plan_id) == plan
            assert waiter.result().summary.status == "optimal"
            assert new.await_end(queued).summary.status == "optimal"

            with new.frozen_solver():
                draining = new.submit(mlp("draining"), time_limit_s=600)
                new.await_state(draining, "running")
                left = new.submit(mlp("left"))
                family = new.descendants()
                new.process.terminate()
                eventually(lambda: "drains" in (tmp_path / "log").read_text())
            assert new.process.wait() == 0
    assert all(map(is_gone, family))
    with opened(Settings(database=database)) as engine, engine.connect() as connection:
        rows = {row.id: (row.state, row.runs) for row in connection.execute(tables.jobs.select())}
    assert (rows[draining.id], rows[left.id]) == (("succeeded", 1), ("queued", 0))

    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    about_it = [line for line in lines if line.get("job_id") == draining.id]
    assert {line["logger"] for line in about_it} == {"meshplan.api", "meshplan.worker"}
    assert all(line["request_id"] for line in lines if line["logger"] == "meshplan.api")


@pytest.mark.parametrize("kind", ["sqlite"])
def test_jobs_outlast_a_full_disk_a_dead_solver_and_sigterm_to_every_process(database):
    with Server(database, heartbeat_s=0.1, drain_s=0) as old:
        with old.frozen_solver():
            old.await_state(job := old.submit(mlp("running"), time_limit_s=600), "running")
            jobs = [job, old.submit(mlp("queued"))]
            writers = [psutil.Process(old.process.pid), *old.descendants("worker.main")]
            usual = writers[0].rlimit(psutil.RLIMIT_FSIZE)
            for process in writers:
                process.rlimit(psutil.RLIMIT_FSIZE, (0, usual[1]))
        time.sleep(3)  # Enough for the solve, and for the sweep to miss the worker twice over.
        assert not any(old.client.get_job(job.id).ended for job in jobs)
        for process in writers:
            process.rlimit(psutil.RLIMIT_FSIZE, usual)
        assert [old.await_end(job).summary.outcome for job in jobs] == ["optimal"] * 2

        with old.frozen_solver() as solver:
            old.await_state(job := old.submit(mlp("killed"), time_limit_s=600), "running")
            solver.kill()
        assert old.await_end(job).summary.outcome == "optimal"

        with old.frozen_solver():
            old.await_state(job := old.submit(mlp("stopped"), time_limit_s=600), "running")
            for process in [*old.descendants(), old.process]:
                process.terminate()
        assert old.process.wait() == 0
    with Server(database) as new:
        assert new.await_end(job).summary.outcome == "optimal"


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_kill_during_an_upload_leaves_no_file(database, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with (
        Server(database, workers=0) as api,
        socket.create_connection(("127.0.0.1", api.port)) as up,
    ):
        up.sendall(b"POST /v1/graphs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 999999\r\n\r\n")
        up.sendall(b" " * 99_999)
        links = Path(f"/proc/{api.process.pid}/fd")
        eventually(lambda: any(link.resolve().parent == tmp_path for link in links.iterdir()))
        api.process.kill()
    assert list(tmp_path.iterdir()) == []
