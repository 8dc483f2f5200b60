"""The service under load, on SQLite and on a PostgreSQL that this starts.

    python -m benchmarks.service [--database sqlite] [--only rates] [--graph FILE]

All runs on loopback, and the load comes from this process, on the same cores.
"""

import argparse
import asyncio
import gzip
import itertools
import json
import secrets
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from pathlib import Path
from subprocess import DEVNULL

import meshplan
from benchmarks.support.load import Line, rate_per_s
from meshplan.cli.operator import DEMO_GRAPH
from meshplan.service.db import tables
from meshplan.service.db.cache import cache_key
from meshplan.service.db.connections import note_bulk_load
from meshplan.service.db.migrations import opened
from meshplan.service.settings import Settings
from meshplan.simulator.resolve import resolve_request
from tests.schemas.examples import mlp
from tests.service.postgresql import KINDS, new_database
from tests.service.running import Server

RANKS = 512
STORED_PLANS = 100_000
ASKED_PLANS = 10_000
ROUNDS, ROUND_S = 3, 0.7
POLLERS, POLLING_S = 8, 8.0
SMALL_JOBS = 2500
MIB = 2**20


def job_body(graph, **fields) -> bytes:
    return json.dumps({"graph": graph, "devices": "h100:4"} | fields).encode()


async def stampede(servers, graph, ranks=RANKS, **fields) -> tuple[set[str], set[bytes]]:
    """Every rank sends the graph and its request at once. Gives the jobs and plans they got."""
    content = graph.model_dump(mode="json", exclude_defaults=True)
    body = gzip.compress(job_body(content, **fields))

    async def rank(line):
        job = json.loads(await line.call("POST", "/v1/jobs", body))
        while job["finished_at"] is None:
            job = json.loads(await line.call("GET", f"/v1/jobs/{job['id']}?wait=60"))
        return job["id"], await line.call("GET", f"/v1/plans/{job['plan_id']}")

    async with Line.many([server.port for server in servers], ranks) as lines:
        job_ids, plans = zip(*await asyncio.gather(*map(rank, lines)), strict=True)
    return set(job_ids), set(plans)


def ranks(server, graph_file) -> None:
    graph = meshplan.Graph.load(graph_file) if graph_file else mlp("ranks")
    fields = {"devices": "h100:128x8", "time_limit_s": 30} if graph_file else {}
    solves = "meshplan_job_solving_seconds_count"
    with Server(server.place, workers=0, log_level="error") as second:
        before, began = server.metric(solves), time.perf_counter()
        job_ids, plans = asyncio.run(stampede([server, second], graph, **fields))
        elapsed_s = time.perf_counter() - began
    for plan in plans:
        meshplan.verify(graph, meshplan.Plan.from_bytes(plan))
    print(
        f"{RANKS} ranks on two servers, {len(graph.ops):,} ops: {len(job_ids)} job, "
        f"{server.metric(solves) - before:.0f} solve, {len(plans)} plan, in {elapsed_s:.1f} s"
    )


def tiny(server, _) -> None:
    times_s = []
    for graph in map(mlp, range(20)):
        began = time.perf_counter()
        server.client.plan(graph, "h100:4")
        times_s.append(time.perf_counter() - began)
    print(f"upload to plan: median {statistics.median(times_s):.2f} s, most {max(times_s):.2f} s")


def polls(server, _) -> None:
    graph = meshplan.Graph.from_bytes(files("meshplan.service").joinpath(DEMO_GRAPH).read_bytes())
    jobs = [
        server.submit(graph, devices="h100:8x8", memory=memory, time_limit_s=600)
        for memory in ("20GiB", "24GiB")
    ]
    for job in jobs:
        server.await_state(job, "running")
    times_s, end = [], time.perf_counter() + POLLING_S

    async def poll(line, job):
        while (began := time.perf_counter()) < end:
            await line.call("GET", f"/v1/jobs/{job.id}")
            times_s.append(time.perf_counter() - began)

    async def poll_all():
        async with Line.many([server.port], POLLERS) as lines:
            await asyncio.gather(*map(poll, lines, itertools.cycle(jobs)))

    asyncio.run(poll_all())
    states = {server.client.cancel_job(job.id).state for job in jobs}
    assert states == {"cancelled"}, "A solve ended before the polls did."
    cuts = statistics.quantiles(times_s, n=100)
    print(
        f"{len(times_s):,} polls while two workers solve: median {cuts[49] * 1e3:.0f} ms, "
        f"99th percentile {cuts[98] * 1e3:.0f} ms"
    )


def rates(server, _) -> None:
    graph = mlp("cached")
    job = server.await_end(server.submit(graph))
    calls = {
        "/healthz": [("GET", "/healthz")],
        "one request": [("POST", "/v1/jobs", job_body(graph.hash))],
        "its plan": [("GET", f"/v1/plans/{job.plan_id}")],
    }
    _print_rates(server, "a few", calls)
    budgets = _store_copies(server, job)
    calls["all different"] = [("POST", "/v1/jobs", job_body(graph.hash, memory=b)) for b in budgets]
    misses = server.metric("meshplan_cache_misses_total")
    _print_rates(server, f"{STORED_PLANS:,}", calls)
    assert server.metric("meshplan_cache_misses_total") == misses


def _print_rates(server, stored, calls) -> None:
    """The kinds of call take turns, so that a change in the machine's load hits them alike."""
    cycles = [itertools.cycle(listed) for listed in calls.values()]
    rounds = [
        [asyncio.run(rate_per_s(server.port, cycle, ROUND_S)) for cycle in cycles]
        for _ in range(ROUNDS)
    ]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    figures = (
        f"{n} {r:,.0f}/s ({r / medians[0]:.2f})" for n, r in zip(calls, medians, strict=True)
    )
    print(f"{stored} plans stored: {', '.join(figures)}")


def _store_copies(server, job) -> range:
    """Copies a job and its plan under other names. Gives budgets that are now in the cache."""
    budgets = range(2**33, 2**33 + ASKED_PLANS)
    keys = [cache_key(resolve_request(job.request.graph_hash, "h100:4", b)) for b in budgets]
    keys += [secrets.token_hex() for _ in range(STORED_PLANS - ASKED_PLANS)]
    with opened(Settings(database=server.place)) as engine, engine.begin() as transaction:
        job_row, plan_row = (
            dict(transaction.execute(table.select().filter_by(id=name)).mappings().one())
            for table, name in ((tables.jobs, job.id), (tables.plans, job.plan_id))
        )
        for start in range(0, STORED_PLANS, 1000):
            batch = keys[start : start + 1000]
            jobs = [job_row | {"id": key, "cache_key": key, "plan_id": key} for key in batch]
            transaction.execute(tables.jobs.insert(), jobs)
            transaction.execute(tables.plans.insert(), [plan_row | {"id": key} for key in batch])
        for table in (tables.jobs, tables.plans):
            note_bulk_load(transaction, table)
    return budgets


def bombs(server, _) -> None:
    bodies = {
        "4 GiB of spaces, gzipped": gzip.compress(b" " * MIB) * 4096,
        "3 GiB of empty lists, gzipped": gzip.compress(b"[]," * MIB) * 1024,
        "a million levels of nesting": b"[" * 10**6 + b"]" * 10**6,
    }
    for name, body in bodies.items():
        with Server(server.place, workers=0, log_level="error") as fresh:
            fresh.http.get("/readyz")
            began = time.perf_counter()
            status = fresh.http.post("/v1/graphs", content=body).status_code
            elapsed_s = time.perf_counter() - began
            peak_bytes = sum(_peak_bytes(p.pid) for p in (fresh.process, *fresh.descendants()))
        print(
            f"{name}: {status} in {elapsed_s:.2f} s; the server peaked at {peak_bytes // MIB} MiB"
        )


def growth(server, _) -> None:
    """One worker has a database to itself, so that it gets every job."""
    graph, sizes = mlp("growth"), []

    def ask(seed):
        fresh.client.plan(graph, "h100", seed=seed)

    kind = "sqlite" if server.place.startswith("sqlite") else "postgresql"
    with new_database(kind) as own, Server(own.url, log_level="error") as fresh:
        for seeds in (range(1), *(range(1 + part, SMALL_JOBS, 5) for part in range(5))):
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(ask, seeds))
            processes = fresh.descendants("worker.main") + fresh.descendants("process.child")
            sizes.append([process.memory_info().rss // MIB for process in processes])
    for name, course in zip(("worker", "solver"), zip(*sizes, strict=True), strict=True):
        print(f"the {name} over {SMALL_JOBS:,} jobs: {', '.join(map(str, course))} MiB")


def _peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


PARTS = {part.__name__: part for part in (tiny, ranks, bombs, rates, polls, growth)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", choices=KINDS, nargs="+", default=KINDS)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=PARTS)
    parser.add_argument("--graph", type=Path, help="What the ranks plan, for 1,024 H100s.")
    flags = parser.parse_args()
    for kind in flags.database:
        print(f"\n{kind}")
        with new_database(kind) as database, Server(database.url, 2, log=DEVNULL) as server:
            for variant in "abcd":  # Until both workers are warm.
                server.await_end(server.submit(mlp(variant)))
            for name in flags.only:
                PARTS[name](server, flags.graph)


if __name__ == "__main__":
    main()
