"""The service's storage and queue, with the test playing both client and worker."""

import sqlalchemy as sa

from meshplan.service.db import tables
from meshplan.service.db.cache import cache_key
from meshplan.service.db.queue import Ticket
from meshplan.service.db.store import Store
from meshplan.service.db.tables import PackedGraph
from meshplan.service.jobs.claims import Claims
from meshplan.service.jobs.intake import Submission
from meshplan.service.jobs.lifecycle import Jobs, document
from meshplan.simulator.resolve import resolve_request
from tests.service.canned import canned_plan, canned_summary

HASH = "0" * 64


class Desk:
    def __init__(self, engine, settings):
        self.engine, self.settings = engine, settings
        self.jobs, self.claims, self.store = (
            part(engine, settings) for part in (Jobs, Claims, Store)
        )

    def with_settings(self, **changes):
        return Desk(self.engine, self.settings.model_copy(update=changes))

    def ask(self, limit_s=10, priority=0, project="p", devices="h100", graph=HASH, **arguments):
        self.store.add_graph(project, PackedGraph(graph, b"graph", 1))
        request = resolve_request(graph, devices, time_limit_s=limit_s, **arguments)
        row, _ = self.jobs.submit(project, Submission(request, cache_key(request), priority))
        return document(row)

    def row(self, job):
        return self.run(tables.jobs.select().filter_by(id=job.id))[0]

    def ticket(self, job):
        row = self.row(job)
        return Ticket(row.project, row.id, row.ticket)

    def claim(self, job, worker="w"):
        return self.claims.claim(self.ticket(job), worker)

    def finish(self, job, status, interrupted=False, claim=None, **figures):
        claim = claim or self.claim(job)
        summary = canned_summary(job.request, status, interrupted=interrupted)
        if status in ("optimal", "feasible"):
            plan = canned_plan(job.request, status, interrupted=interrupted, **figures)
            summary = plan.summary
            self.store.add_plan(claim.ticket.project, plan, claim.row.kind)
        self.claims.succeed(claim, summary)
        return self.jobs.get(claim.ticket.project, job.id)

    def queue(self):
        """The waiting tickets, in the order in which DBOS hands them out."""
        return self.tickets("WHERE status = 'ENQUEUED'")

    def tickets(self, condition=""):
        schema = "dbos." * (self.engine.dialect.name == "postgresql")
        query = f"SELECT workflow_uuid FROM {schema}workflow_status {condition}"
        return [row[0] for row in self.run(sa.text(f"{query} ORDER BY priority, created_at"))]

    def run(self, statement):
        with self.engine.begin() as transaction:
            result = transaction.execute(statement)
            return result.all() if result.returns_rows else None
