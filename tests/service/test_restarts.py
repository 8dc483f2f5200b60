"""An accepted job and a cached plan outlive the processes that held them."""

import sqlite3
from contextlib import closing

from meshplan.service.worker import MAX_RUNS
from tests.schemas.examples import mlp
from tests.service.running import Server, eventually, is_gone


def test_the_cache_and_open_jobs_survive_a_kill_of_the_api(tmp_path):
    with Server(tmp_path) as server:
        cached = server.await_end(server.submit(mlp("cached")))
        plan = server.client.get_plan(cached.plan_id)
        with server.frozen_solver():
            running = server.submit(mlp("running"), time_limit_s=600)
            server.await_state(running, "running")
            queued = server.submit(mlp("queued"))
            family = server.descendants()
            server.process.kill()
            eventually(lambda: all(map(is_gone, family)))

    with Server(tmp_path) as server:
        assert server.submit(mlp("cached")) == cached
        assert server.client.get_plan(cached.plan_id) == plan
        assert server.await_end(running).summary.status == "optimal"
        assert server.await_end(queued).summary.status == "optimal"
        family = server.descendants()
    assert all(map(is_gone, family))


def test_a_dead_workers_job_is_taken_over_but_not_for_ever(tmp_path):
    with Server(tmp_path, heartbeat_s=0.1) as server:
        assert end_after_a_kill(server, "taken over").summary.status == "optimal"
        with closing(sqlite3.connect(tmp_path / "meshplan.sqlite", timeout=30)) as database:
            # Every new job then looks as if all but one of its runs had already been lost.
            database.execute(
                "CREATE TRIGGER used AFTER INSERT ON jobs BEGIN "
                f"UPDATE jobs SET runs = {MAX_RUNS - 1} WHERE id = NEW.id; END"
            )
        assert "workers died" in end_after_a_kill(server, "poison").error.detail


def end_after_a_kill(server, name):
    with server.frozen_solver():
        job = server.submit(mlp(name), time_limit_s=600)
        server.await_state(job, "running")
        (worker,) = server.descendants("service.worker")
        worker.kill()
    return server.await_end(job)
