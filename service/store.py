"""Graphs and plans, each stored once per project under the hash of its content."""

import contextlib
import gzip
import time
from typing import Any

import sqlalchemy as sa

from meshplan.schemas.errors import InputError
from meshplan.schemas.job import PlanList
from meshplan.schemas.plan import Plan
from meshplan.schemas.summary import Summary
from meshplan.service.intake import PackedGraph
from meshplan.service.tables import graphs, plans


class Store:
    """Contents go in and come out as gzipped JSON. The first to be stored under a name stays."""

    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def add_graph(self, project: str, graph: PackedGraph) -> None:
        self._add(graphs, project=project, hash=graph.hash, content=graph.content)

    def has_graph(self, project: str, graph_hash: str) -> bool:
        query = sa.select(graphs.c.hash).filter_by(project=project, hash=graph_hash)
        with self._engine.connect() as connection:
            return connection.scalar(query) is not None

    def graph(self, project: str, graph_hash: str) -> bytes | None:
        return self._content(graphs, project=project, hash=graph_hash)

    def add_plan(self, project: str, plan: Plan) -> None:
        summary = plan.summary
        self._add(
            plans,
            project=project,
            id=summary.plan_id,
            graph_hash=summary.graph_hash,
            devices=summary.request.devices.name,
            peak_bytes=summary.peak_bytes,
            summary=summary.model_dump_json(),
            content=gzip.compress(plan.to_bytes(), compresslevel=6),
        )

    def plan(self, project: str, plan_id: str) -> bytes | None:
        return self._content(plans, project=project, id=plan_id)

    def list_plans(
        self,
        project: str,
        graph_hash: str,
        *,
        devices: str | None,
        max_peak_bytes: int | None,
        limit: int,
        cursor: str | None,
    ) -> PlanList:
        order = (plans.c.created_at_s, plans.c.id)
        query = (
            sa.select(plans.c.summary, *order)
            .filter_by(project=project, graph_hash=graph_hash)
            .order_by(*(column.desc() for column in order))
            .limit(limit + 1)
        )
        if devices is not None:
            query = query.where(plans.c.devices == devices)
        if max_peak_bytes is not None:
            query = query.where(plans.c.peak_bytes <= max_peak_bytes)
        if cursor is not None:
            query = query.where(sa.tuple_(*order) < _read_cursor(cursor))
        with self._engine.connect() as connection:
            rows = connection.execute(query).all()
        page = rows[:limit]
        return PlanList(
            plans=tuple(Summary.model_validate_json(row.summary) for row in page),
            next_cursor=f"{page[-1].created_at_s!r}_{page[-1].id}" if rows[limit:] else None,
        )

    def _add(self, table: sa.Table, **values: Any) -> None:
        with contextlib.suppress(sa.exc.IntegrityError), self._engine.begin() as transaction:
            transaction.execute(table.insert().values(created_at_s=time.time(), **values))

    def _content(self, table: sa.Table, **key: str) -> bytes | None:
        with self._engine.connect() as connection:
            content: bytes | None = connection.scalar(sa.select(table.c.content).filter_by(**key))
        return content


def _read_cursor(cursor: str) -> tuple[float, str]:
    try:
        created_at_s, plan_id = cursor.split("_")
        return float(created_at_s), plan_id
    except ValueError:
        raise InputError("The cursor is damaged. Pass `next_cursor` as it came.") from None
