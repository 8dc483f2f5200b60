"""What is deleted, and when. Jobs keep their plans, and jobs and plans keep their graphs."""

import contextlib
import time
from typing import Any

import sqlalchemy as sa

from meshplan.schemas.job import OPEN_STATES
from meshplan.service.db.cache import LASTING_SCOPES
from meshplan.service.db.connections import FAILURES, locked
from meshplan.service.db.queue import Queue
from meshplan.service.db.tables import graphs, jobs, plans, questions
from meshplan.service.settings import Settings

DELETED_AT_ONCE = 200
LONGEST_INTERVAL_S = 600.0


def expiry_interval_s(settings: Settings) -> float:
    """The time between passes of `expire`, and the precision to which a use is recorded."""
    return min(LONGEST_INTERVAL_S, settings.keep_jobs_s / 10, settings.keep_unused_s / 10)


def is_use_news(used_at_s: float, settings: Settings) -> bool:
    """Whether a use is worth a write. Most follow another closely."""
    return used_at_s < time.time() - expiry_interval_s(settings)


def record_use(engine: sa.Engine, table: sa.Table, **key: str) -> None:
    """Puts off a row's expiry. A failure is ignored, as reads must go on with a full disk."""
    with contextlib.suppress(*FAILURES), engine.begin() as transaction:
        transaction.execute(table.update().filter_by(**key).values(used_at_s=time.time()))


def expire(engine: sa.Engine, settings: Settings, now_s: float) -> None:
    old_s, unused_s = now_s - settings.keep_jobs_s, now_s - settings.keep_unused_s
    has_ended = jobs.c.state.not_in(OPEN_STATES)
    is_cached = sa.func.coalesce(jobs.c.answers, "").in_(LASTING_SCOPES)
    _delete(engine, jobs, has_ended, ~is_cached, jobs.c.used_at_s < old_s)
    _delete(engine, jobs, has_ended, is_cached, jobs.c.used_at_s < unused_s)
    _delete(engine, questions, questions.c.used_at_s < unused_s)
    _delete(engine, plans, plans.c.used_at_s < unused_s, ~_names(jobs.c.plan_id, plans.c.id))
    is_named = _names(jobs.c.graph_hash, graphs.c.hash) | _names(plans.c.graph_hash, graphs.c.hash)
    _delete(engine, graphs, graphs.c.used_at_s < unused_s, ~is_named)
    with engine.connect() as connection:
        held = set(connection.scalars(sa.select(jobs.c.ticket).where(~has_ended)))
    Queue(engine).prune(old_s, held)


def _names(reference: sa.Column[Any], name: sa.Column[Any]) -> sa.Exists:
    return sa.exists().where(reference.table.c.project == name.table.c.project, reference == name)


def _delete(engine: sa.Engine, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> None:
    """Deletes rows in short transactions, each under the lock that a new job also takes."""
    _, name = table.primary_key
    query = sa.select(table.c.project, name).where(*conditions).limit(DELETED_AT_ONCE)
    while True:
        with engine.connect() as connection:
            rows = connection.execute(query).all()
        if not rows:
            return
        for project in {row.project for row in rows}:
            names = [row[1] for row in rows if row.project == project]
            delete = table.delete().filter_by(project=project).where(name.in_(names), *conditions)
            with locked(engine, project) as transaction:
                transaction.execute(delete)
