"""Graphs and plans, each stored once per project under the hash of its content."""

import contextlib
import gzip
import hashlib
import logging
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from meshplan.schemas.job import PlanList
from meshplan.schemas.plan import Plan
from meshplan.schemas.request import Request
from meshplan.schemas.summary import Summary
from meshplan.service.db.cache import cost_of, family_key
from meshplan.service.db.connections import FAILURES, locked, read_page, upsert
from meshplan.service.db.expiry import is_use_news, record_use
from meshplan.service.db.quotas import require_storage
from meshplan.service.db.tables import JobKind, PackedGraph, graphs, jobs, plans
from meshplan.service.problems import ProblemError
from meshplan.service.settings import Settings

STARTS_TRIED = 3

log = logging.getLogger("meshplan.store")


class PlanFilter(NamedTuple):
    """Which plans to list; a field that is None keeps all."""

    graph_hash: str | None = None
    devices: str | None = None
    max_peak_bytes: int | None = None


class DamagedError(ProblemError):
    """What was read is missing or did not match its checksum, and has been dropped."""


class Store:
    """The stored graphs and plans, as gzipped JSON. The first to be stored under a name stays."""

    def __init__(self, engine: sa.Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings

    def add_graph(self, project: str, graph: PackedGraph) -> None:
        if self.has_graph(project, graph.hash):
            return
        row = _content_columns(graph.hash, graph.content)
        row |= {"strategies": graph.strategies, "title": graph.title}
        with locked(self._engine, project) as transaction:
            key = {"project": project, "hash": graph.hash}
            if transaction.scalar(sa.select(graphs.c.hash).filter_by(**key)) is None:
                require_storage(transaction, project, len(graph.content), self._settings)
                transaction.execute(graphs.insert().values(**key, **row))

    def has_graph(self, project: str, graph_hash: str) -> bool:
        return self._use(graphs, project=project, hash=graph_hash) is not None

    def graph(self, project: str, graph_hash: str) -> bytes | None:
        row = self._use(graphs, "content", "checksum", project=project, hash=graph_hash)
        if row and row.checksum != _checksum(graph_hash, row.content):
            captures = jobs.update().filter_by(
                project=project, graph_hash=graph_hash, kind="capture"
            )
            self._drop(
                captures.values(answers=None),
                graphs.delete().filter_by(project=project, hash=graph_hash),
            )
            raise _damaged(f"graph {graph_hash}", "POST it to /v1/graphs again.")
        return row.content if row else None

    def titles(self, project: str, graph_hashes: Iterable[str]) -> dict[str, str]:
        query = sa.select(graphs.c.hash, graphs.c.title).filter_by(project=project)
        with self._engine.connect() as connection:
            rows = connection.execute(query.where(graphs.c.hash.in_(set(graph_hashes))))
            return {row.hash: row.title for row in rows}

    def add_plan(self, project: str, plan: Plan, kind: JobKind = "solve") -> None:
        """Stores a plan. No quota applies, as the job that made the plan was accepted."""
        summary = plan.summary
        assert summary.plan_id is not None
        row = _content_columns(summary.plan_id, gzip.compress(plan.to_bytes(), compresslevel=6))
        with self._engine.begin() as transaction:
            insert = upsert(transaction, plans).values(
                project=project,
                id=summary.plan_id,
                graph_hash=summary.graph_hash,
                devices=summary.request.devices.name,
                peak_bytes=summary.peak_bytes,
                summary=summary.model_dump_json(),
                family=family_key(summary.request),
                needed_bytes=summary.needed_bytes,
                cost=cost_of(summary),
                kind=kind,
                **row,
            )
            just_used = {"used_at_s": time.time()} | ({"kind": kind} if kind == "solve" else {})
            transaction.execute(
                insert.on_conflict_do_update(index_elements=plans.primary_key, set_=just_used)
            )

    def list_as_answer(self, project: str, plan_id: str | None) -> None:
        """Makes a check's plan one that the pages list, as it is a study's answer."""
        update = plans.update().filter_by(project=project, id=plan_id, kind="check")
        with contextlib.suppress(*FAILURES), self._engine.begin() as transaction:
            transaction.execute(update.values(kind="solve"))

    def plan(self, project: str, plan_id: str) -> bytes | None:
        row = self._use(plans, "content", "checksum", project=project, id=plan_id)
        if row and row.checksum == _checksum(plan_id, row.content):
            return bytes(row.content)
        gives_it_out = sa.and_(
            jobs.c.project == project, jobs.c.plan_id == plan_id, jobs.c.answers.is_not(None)
        )
        with self._engine.connect() as connection:
            if row is None and not connection.scalar(sa.select(sa.exists().where(gives_it_out))):
                return None
        self._drop(
            jobs.update().where(gives_it_out).values(answers=None),
            plans.delete().filter_by(project=project, id=plan_id),
        )
        raise _damaged(f"plan {plan_id}", "Submit the request again, for a new solve.")

    def best_plan(self, project: str, request: Request) -> bytes | None:
        """The best of the sound plans that fit the budget and were made for such a request."""
        query = (
            sa.select(plans.c.id)
            .filter_by(project=project, family=family_key(request))
            .where(plans.c.needed_bytes <= request.memory_budget_bytes)
            .order_by(plans.c.cost, plans.c.needed_bytes)
            .limit(STARTS_TRIED)
        )
        with self._engine.connect() as connection:
            plan_ids = connection.scalars(query).all()
        for plan_id in plan_ids:
            with contextlib.suppress(DamagedError):
                if content := self.plan(project, plan_id):
                    return content
        return None

    def list_plans(
        self, project: str, only: PlanFilter, limit: int, cursor: str | None
    ) -> PlanList:
        query = sa.select(*plans.c["summary", "created_at_s", "id"]).filter_by(project=project)
        if only.graph_hash is not None:
            query = query.where(plans.c.graph_hash == only.graph_hash)
        if only.devices is not None:
            query = query.where(plans.c.devices == only.devices)
        if only.max_peak_bytes is not None:
            query = query.where(plans.c.peak_bytes <= only.max_peak_bytes)
        rows, next_cursor = read_page(self._engine, query, limit, cursor)
        summaries = tuple(Summary.model_validate_json(row.summary) for row in rows if row.summary)
        return PlanList(plans=summaries, next_cursor=next_cursor)

    def _use(self, table: sa.Table, *columns: str, **key: str) -> sa.Row[Any] | None:
        query = sa.select(*table.c[("used_at_s", *columns)]).filter_by(**key)
        with self._engine.connect() as connection:
            row = connection.execute(query).first()
        if row and is_use_news(row.used_at_s, self._settings):
            record_use(self._engine, table, **key)
        return row

    def _drop(self, *statements: sa.Executable) -> None:
        with self._engine.begin() as transaction:
            for statement in statements:
                transaction.execute(statement)


def _content_columns(name: str, content: bytes) -> dict[str, Any]:
    return {
        "content": content,
        "checksum": _checksum(name, content),
        "size_bytes": len(content),
        "created_at_s": time.time(),
        "used_at_s": time.time(),
    }


def _checksum(name: str, content: object) -> str:
    """The hash of the content with its name, so that content in the wrong row does not pass."""
    blob = content if isinstance(content, bytes) else b""  # SQLite's columns can hold anything.
    return hashlib.sha256(name.encode() + blob).hexdigest()


def _damaged(what: str, cure: str) -> DamagedError:
    log.error("The stored %s was damaged. Check the database's disk.", what)
    return DamagedError("not-found", f"The stored {what} was damaged, and is dropped. {cure}")
