"""An accepted job, a cached plan and a waiting client outlive the processes that held them."""

import json
from concurrent.futures import ThreadPoolExecutor

from meshplan.schemas.job import JobRequest
from meshplan.service.db import tables
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from tests.schemas.examples import mlp
from tests.service.running import Server, eventually, is_gone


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
