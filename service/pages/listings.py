"""The rows of the lists. A study's checks are in neither: they stay with their question."""

import math
from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa

from meshplan.schemas.job import Job
from meshplan.schemas.summary import Summary
from meshplan.service.api.state import AppState
from meshplan.service.db.cache import cache_key, cost_of
from meshplan.service.db.connections import read_page
from meshplan.service.db.questions import Question
from meshplan.service.db.tables import graphs, jobs, plans, questions
from meshplan.service.jobs.lifecycle import document

PLANS_READ = 500


class Name(NamedTuple):
    """A graph's title, such as "llama-3-8b, 8 x 8192", as its model and the rest."""

    model: str
    shape: str

    @classmethod
    def of(cls, title: str | None, graph_hash: str) -> "Name":
        model, _, shape = (title or f"Untitled graph {graph_hash[:6]}").partition(", ")
        return cls(model, shape)

    def __str__(self) -> str:
        return ", ".join(filter(None, self))


class JobEntry(NamedTuple):
    """A job that was asked for itself, or a question."""

    created_at_s: float
    id: str
    name: Name
    job: Job | None = None
    question: Question | None = None

    @property
    def is_open(self) -> bool:
        return (
            self.question.course.state == "open"
            if self.question
            else not (self.job and self.job.ended)
        )


class PlanEntry(NamedTuple):
    """A stored plan."""

    created_at_s: float
    name: Name
    summary: Summary

    @property
    def unit(self) -> str:
        rates = self.summary.throughput
        return "tokens" if rates and rates.tokens_per_s else "samples"

    @property
    def rate(self) -> float:
        """Its `unit` a second."""
        rates = self.summary.throughput
        return (rates and (rates.tokens_per_s or rates.samples_per_s)) or 0.0


ORDERS: dict[str, Callable[[PlanEntry], float]] = {
    "newest": lambda entry: -entry.created_at_s,
    "most throughput": lambda entry: -entry.rate,
    "shortest step": lambda entry: entry.summary.step_time_s or math.inf,
    "least memory": lambda entry: entry.summary.needed_bytes,
}


def name_of(service: AppState, project: str, graph_hash: str) -> Name:
    return Name.of(service.store.titles(project, [graph_hash]).get(graph_hash), graph_hash)


def listed_jobs(
    service: AppState, project: str, limit: int, cursor: str | None
) -> tuple[list[JobEntry], str | None]:
    """A page of jobs and questions, newest first, and the cursor of the next."""
    own = jobs.select().filter_by(project=project, kind="solve")
    solves = read_page(service.engine, own, limit, cursor)
    asked = read_page(service.engine, questions.select().filter_by(project=project), limit, cursor)
    titles = service.store.titles(project, (row.graph_hash for row in solves.rows))
    entries = [
        JobEntry(
            row.created_at_s,
            row.id,
            Name.of(titles.get(row.graph_hash), row.graph_hash),
            document(row),
        )
        for row in service.jobs.sound(solves.rows)
    ]
    for each in filter(None, map(Question.of, asked.rows)):
        entries.append(
            JobEntry(each.created_at_s, each.id, Name.of(each.asked.title, ""), None, each)
        )
    entries.sort(key=lambda entry: entry[:2], reverse=True)
    shown, has_more = entries[:limit], entries[limit:] or solves.next_cursor or asked.next_cursor
    return shown, f"{shown[-1].created_at_s!r}_{shown[-1].id}" if shown and has_more else None


def listed_plans(
    service: AppState, project: str, words: str, order: str, cursor: str | None
) -> tuple[dict[str, list[PlanEntry]], str | None]:
    """The plans by model, one for each request. Each of `words` is in its title or its devices."""
    of_graph = (graphs.c.project == plans.c.project) & (graphs.c.hash == plans.c.graph_hash)
    query = (
        sa.select(*plans.c["summary", "created_at_s", "id", "family"], graphs.c.title)
        .outerjoin_from(plans, graphs, of_graph)
        .where(plans.c.project == project, plans.c.kind == "solve")
    )
    for word in words.split():
        found = (
            text.icontains(word, autoescape=True) for text in (graphs.c.title, plans.c.devices)
        )
        query = query.where(sa.or_(*found))
    rows, next_cursor = read_page(service.engine, query, PLANS_READ, cursor)
    by_request: dict[tuple[str, int], list[PlanEntry]] = {}
    for row in (row for row in rows if row.summary):
        summary = Summary.model_validate_json(row.summary)
        entry = PlanEntry(row.created_at_s, Name.of(row.title, summary.graph_hash), summary)
        by_request.setdefault((row.family, summary.memory_budget_bytes), []).append(entry)
    best = (min(entries, key=_worth) for entries in by_request.values())
    by_model: dict[str, list[PlanEntry]] = {}
    for entry in sorted(best, key=ORDERS[order]):
        by_model.setdefault(entry.name.model, []).append(entry)
    return by_model, next_cursor


def stored_plan(service: AppState, project: str, plan_id: str) -> PlanEntry | None:
    query = sa.select(*plans.c["summary", "created_at_s", "graph_hash"])
    with service.engine.connect() as connection:
        row = connection.execute(query.filter_by(project=project, id=plan_id)).first()
    if not (row and row.summary):
        return None
    name = name_of(service, project, row.graph_hash)
    return PlanEntry(row.created_at_s, name, Summary.model_validate_json(row.summary))


def job_of_plan(service: AppState, project: str, entry: PlanEntry) -> str | None:
    """The job that ended with the plan; or the one that was cancelled while it had that plan."""
    summary = entry.summary
    was_cancelled = (jobs.c.cache_key == cache_key(summary.request)) & (jobs.c.state == "cancelled")
    query = sa.select(jobs.c.id).filter_by(project=project)
    with service.engine.connect() as connection:
        ended = connection.scalar(query.filter_by(plan_id=summary.plan_id).limit(1))
        found: str | None = ended or connection.scalar(query.where(was_cancelled).limit(1))
    return found


def _worth(entry: PlanEntry) -> tuple[float, bool]:
    return cost_of(entry.summary), entry.summary.interrupted
