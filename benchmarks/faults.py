"""Jobs flow while solvers, workers and servers are killed at random, and PostgreSQL crashes.

    python -m benchmarks.faults [--database sqlite] [--jobs 1000] [--faults 100] [--seed 0]

Fails unless every accepted job succeeds with a plan that verifies, that is no slower than any
which its progress showed, that is within the gap of an undisturbed solve's, and that a later rank
gets too.
"""

import argparse
import contextlib
import logging
import math
import random
import signal
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

import meshplan
from meshplan.schemas.job import Job
from meshplan.service.db import tables
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from meshplan.solver import solve
from meshplan.solver.engines import OPTIMAL_GAP
from tests.service.postgresql import KINDS, new_database
from tests.service.running import Command, Server, eventually
from tests.solver.graphs import devices, random_graph

CLIENTS = 6
SETTINGS = {"heartbeat_s": 0.3, "drain_s": 0, "solver_threads": 1, "log": subprocess.DEVNULL}
TIME_LIMIT_S = 10
ROUNDING = 1 + 1e-9


class Fleet(contextlib.ExitStack):
    """So many `meshplan serve` and as many `meshplan worker`, on one database."""

    def __init__(self, database, hosts: int, rng: random.Random) -> None:
        super().__init__()
        self._database, self._rng = database, rng
        self._workers = [self._worker() for _ in range(hosts)]
        self.servers = [self._server(port=0) for _ in range(hosts)]
        self.faults = [self.kill_api, self.kill_worker, self.kill_solver]
        self.faults += [self.crash_postgresql] if database.postgresql else []
        self.faults += [self.stop_host]

    def kill_api(self) -> None:
        server = self.servers.pop(self._rng.randrange(len(self.servers)))
        server.process.kill()
        server.process.wait()
        self.servers.append(self._server(server.port))

    def kill_worker(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._busy_solver(self._rng.choice(self._workers)).parent().kill()

    def kill_solver(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            self._busy_solver(self._rng.choice(self._workers)).kill()

    def stop_host(self) -> None:
        """Signals all the processes of one `meshplan worker` at once, as systemd does."""
        worker = self._workers.pop(self._rng.randrange(len(self._workers)))
        self._busy_solver(worker)
        sig = self._rng.choice([signal.SIGTERM, signal.SIGKILL])
        for process in [*worker.descendants(), worker.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(sig)
        worker.process.wait()
        self._workers.append(self._worker())

    def crash_postgresql(self) -> None:
        self._database.postgresql.crash()
        time.sleep(self._rng.uniform(0, 1))
        self._database.postgresql.start()

    def _server(self, port: int) -> Server:
        return self.enter_context(Server(self._database.url, workers=0, port=port, **SETTINGS))

    def _worker(self) -> Command:
        """Waits for its first line, since a command refuses to start while its database is away."""
        worker = self.enter_context(Command(["worker"], self._database.url, **SETTINGS))
        assert worker.process.stdout.readline().startswith("Solving")
        return worker

    def _busy_solver(self, worker: Command) -> psutil.Process:
        """The worker's solver, once it has been seen to rest and then to work, or soon after."""
        solver = eventually(lambda: worker.descendants("process.child"))[0]
        deadline = time.monotonic() + 2
        with contextlib.suppress(psutil.NoSuchProcess):
            for status in (psutil.STATUS_SLEEPING, psutil.STATUS_RUNNING):
                while solver.status() != status and time.monotonic() < deadline:
                    time.sleep(0.005)
        time.sleep(self._rng.uniform(0, 0.05))
        return solver


def fault_run(database, jobs: int, faults: int, hosts: int, seed: int) -> Counter[str]:
    """Counts what was done to the fleet, and how the jobs ended."""
    rng, counts = random.Random(seed), Counter[str]()
    with Fleet(database, hosts, rng) as fleet, ThreadPoolExecutor(CLIENTS) as pool:
        urls = [server.url for server in fleet.servers]
        graphs = [random_graph(seed * 10_000 + number, layers=4) for number in range(jobs)]
        asked = [
            pool.submit(_see_through, rng.choice(urls), graph, number)
            for number, graph in enumerate(graphs)
        ]
        plan = (fleet.faults * faults)[:faults]
        rng.shuffle(plan)
        for index, fault in enumerate(plan):
            due = 1 + index * jobs // (faults + 1)
            eventually(lambda due=due: sum(future.done() for future in asked) >= due)
            if all(future.done() for future in asked):
                break
            fault()
            counts[fault.__name__] += 1
        ends = [future.result() for future in asked]
    with opened(Settings(database=database.url)) as engine, engine.connect() as connection:
        rows = connection.execute(tables.jobs.select()).all()
    assert {row.id for row in rows} == {job.id for job in ends} and len(rows) == jobs
    counts["taken over"] = sum(row.runs > 1 for row in rows)
    for graph, job in zip(graphs, ends, strict=True):
        calm = solve(graph, job.request, workers=1).summary
        assert job.summary.step_time_s * (1 - max(calm.gap, OPTIMAL_GAP)) <= calm.step_time_s, job
        counts[job.summary.outcome] += 1
        counts["slower than undisturbed"] += job.summary.step_time_s > calm.step_time_s * ROUNDING
    return counts


def _see_through(url: str, graph: meshplan.Graph, number: int) -> Job:
    """Follows the job that was accepted to its end before it asks again, so a lost one shows."""
    asked = meshplan.JobRequest(
        graph=graph,
        devices=devices(4, link=1e6),
        time_limit_s=TIME_LIMIT_S,
        options={"seed": number},
    )
    with meshplan.Client(url, "", retry_s=120, transport=httpx.HTTPTransport()) as client:
        job, shown_s = client.submit_job(asked), math.inf
        while not (job := client.get_job(job.id, wait_s=0.5)).ended:
            shown_s = min(shown_s, (job.progress and job.progress.step_time_s) or math.inf)
        assert job.state == "succeeded", job
        plan = client.get_plan(job.plan_id)
        assert (plan.id, plan.request) == (job.plan_id, job.request)
        assert meshplan.verify(graph, plan).step_time_s <= shown_s * ROUNDING, job
        assert client.submit_job(asked).plan_id == job.plan_id
    return job


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    logging.getLogger("meshplan.client").setLevel(logging.ERROR)  # Its retries are expected.
    for kind in flags.database:
        began = time.monotonic()
        with new_database(kind) as database:
            counts = fault_run(database, flags.jobs, flags.faults, hosts=2, seed=flags.seed)
        figures = (f"{name.replace('_', ' ')}: {count}" for name, count in sorted(counts.items()))
        print(
            f"{kind}: all {flags.jobs} jobs passed in {time.monotonic() - began:.0f} s;",
            ", ".join(figures),
        )


if __name__ == "__main__":
    main()
