"""Jobs flow while workers, solvers and API processes are killed and PostgreSQL crashes.

    python -m benchmarks.faults [--database sqlite] [--jobs 200] [--faults 24] [--seed 0]

Fails unless every accepted job ends and every plan verifies.
"""

import argparse
import contextlib
import random
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil

import meshplan
from meshplan.service.db import tables
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from tests.service.postgresql import KINDS, new_database
from tests.service.running import Command, Server, eventually
from tests.solver.graphs import devices, random_graph

CLIENTS = 6
SETTINGS = {"heartbeat_s": 0.3, "log": subprocess.DEVNULL}


class Fleet(contextlib.ExitStack):
    """So many `meshplan serve` and as many `meshplan worker`, on one database."""

    def __init__(self, database, hosts: int, rng: random.Random) -> None:
        super().__init__()
        self._database, self._rng = database, rng
        self._workers = [
            self.enter_context(Command(["worker"], database.url, **SETTINGS)) for _ in range(hosts)
        ]
        self.servers = [self._server(port=0) for _ in range(hosts)]
        self.faults = [self.kill_api, self.kill_worker, self.kill_solver]
        self.faults += [self.crash_postgresql] if database.postgresql else []

    def kill_api(self) -> None:
        server = self.servers.pop(self._rng.randrange(len(self.servers)))
        server.process.kill()
        server.process.wait()
        self.servers.append(self._server(server.port))

    def kill_worker(self) -> None:
        self._kill_when_solving(lambda solver: solver.parent())

    def kill_solver(self) -> None:
        self._kill_when_solving(lambda solver: solver)

    def crash_postgresql(self) -> None:
        self._database.postgresql.crash()
        time.sleep(self._rng.uniform(0, 1))
        self._database.postgresql.start()

    def _server(self, port: int) -> Server:
        return self.enter_context(Server(self._database.url, workers=0, port=port, **SETTINGS))

    def _kill_when_solving(self, victim_of) -> None:
        """Or soon after, if the solver stays idle."""
        worker = self._rng.choice(self._workers)
        solver = eventually(lambda: worker.descendants("process.child"))[0]
        deadline = time.monotonic() + 1
        with contextlib.suppress(psutil.NoSuchProcess):
            while solver.status() != psutil.STATUS_RUNNING and time.monotonic() < deadline:
                time.sleep(0.005)
            victim_of(solver).kill()


def fault_run(database, jobs: int, faults: int, hosts: int, seed: int) -> Counter[str]:
    """Counts what was done to the fleet, and how the jobs ended."""
    rng, counts = random.Random(seed), Counter[str]()
    with Fleet(database, hosts, rng) as fleet, ThreadPoolExecutor(CLIENTS) as pool:
        urls = [server.url for server in fleet.servers]
        asked = [pool.submit(_see_through, rng.choice(urls), seed, job) for job in range(jobs)]
        plan = (fleet.faults * faults)[:faults]
        rng.shuffle(plan)
        for index, fault in enumerate(plan):
            due = 1 + index * jobs // (faults + 1)
            eventually(lambda due=due: sum(future.done() for future in asked) >= due)
            fault()
            counts[fault.__name__] += 1
        ends = dict(future.result() for future in asked)
    with opened(Settings(database=database.url)) as engine, engine.connect() as connection:
        rows = connection.execute(tables.jobs.select()).all()
    assert {row.id: row.state for row in rows} == ends and len(ends) == jobs
    counts["taken over"] = sum(row.runs > 1 for row in rows)
    return counts + Counter(ends.values())


def _see_through(url: str, seed: int, number: int) -> tuple[str, str]:
    """Follows the job that was accepted, and never asks again, so that a lost one shows."""
    graph = random_graph(seed * 10_000 + number, layers=4)
    asked = meshplan.JobRequest(
        graph=graph, devices=devices(4), time_limit_s=2, options={"seed": number}
    )
    with meshplan.Client(url, "", retry_s=120, transport=httpx.HTTPTransport()) as client:
        job_id = client.submit_job(asked).id
        job = eventually(lambda: (now := client.get_job(job_id, wait_s=5)).ended and now)
        if job.error:
            assert "signal 9" in job.error.detail or "workers died" in job.error.detail, job.error
        else:
            plan = client.get_plan(job.plan_id)
            assert (plan.id, plan.request) == (job.plan_id, job.request)
            meshplan.verify(graph, plan)
    return job.id, job.state


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--faults", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    for kind in flags.database:
        with new_database(kind) as database:
            counts = fault_run(database, flags.jobs, flags.faults, hosts=2, seed=flags.seed)
        figures = (f"{name.replace('_', ' ')}: {count}" for name, count in sorted(counts.items()))
        print(f"{kind}: all {flags.jobs} jobs ended and every plan verified;", ", ".join(figures))


if __name__ == "__main__":
    main()
