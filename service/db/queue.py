"""The durable queue, and the only module that knows DBOS. It carries ids, never documents."""

from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from meshplan.schemas.job import MAX_PRIORITY
from meshplan.service.db.connections import is_sqlite
from meshplan.service.db.tables import JobKind

APPLICATION = "meshplan"
SOLVES, CAPTURES = "solves-by-project", "captures-by-project"
# The function that runs a ticket of each queue.
WORKFLOWS = {SOLVES: "run_job", CAPTURES: "run_capture"}
# DBOS would use a hash of the code, and strand every queued job at an upgrade.
APPLICATION_VERSION = "1"
POLL_INTERVAL_S = 0.1
STOP_TIMEOUT_S = 5
PRUNED_AT_ONCE = 500


class Ticket(NamedTuple):
    """A job's place in the queue. A job that gets a new ticket ignores its old ones."""

    project: str
    job_id: str
    id: str


def migrate_queue(engine: sa.Engine) -> None:
    DBOS.migrate(engine.url.render_as_string(hide_password=False))
    # A partition per project: a free worker picks one at random, so none can starve another.
    for name in WORKFLOWS:
        _client(engine).register_queue(
            name,
            worker_concurrency=1,
            partition_worker_concurrency=1,
            polling_interval_sec=POLL_INTERVAL_S,
        )


class Queue:
    """The queue as those who submit jobs use it."""

    def __init__(self, engine: sa.Engine) -> None:
        self._client = _client(engine)
        schema = None if is_sqlite(engine) else "dbos"
        names = ("workflow_uuid", "status")
        self._tickets = sa.table("workflow_status", *map(sa.column, names), schema=schema).c

    def put(self, transaction: sa.Connection, ticket: Ticket, priority: int, kind: JobKind) -> None:
        """Enqueues a ticket in the transaction of its job's row, so that neither exists alone."""
        name = CAPTURES if kind == "capture" else SOLVES
        options: EnqueueOptions = {
            "queue_name": name,
            "queue_partition_key": ticket.project,
            "workflow_name": WORKFLOWS[name],
            "workflow_id": ticket.id,
            "app_version": APPLICATION_VERSION,
            "priority": 2 + MAX_PRIORITY - priority,  # DBOS runs the lowest first, from 1.
        }
        self._client.enqueue_in_transaction(transaction, options, *ticket)

    def withdraw(self, ticket_id: str) -> None:
        """Cancels a ticket that its job no longer holds, to spare the workers."""
        self._client.cancel_workflow(ticket_id)

    def is_waiting(self, ticket_id: sa.ColumnElement[str]) -> sa.Exists:
        """The SQL condition that a worker has yet to take this ticket."""
        tickets = self._tickets
        return sa.exists().where(tickets.workflow_uuid == ticket_id, tickets.status == "ENQUEUED")

    def prune(self, before_s: float, held: Collection[str]) -> None:
        """Deletes the tickets from before this time, but for those that open jobs hold."""
        end = datetime.fromtimestamp(max(before_s, 0), UTC).isoformat()
        old = self._client.list_workflows(end_time=end, load_input=False, load_output=False)
        spent = [ticket.workflow_id for ticket in old if ticket.workflow_id not in held]
        for first in range(0, len(spent), PRUNED_AT_ONCE):
            self._client.delete_workflows(spent[first : first + PRUNED_AT_ONCE])


def start_consuming(
    engine: sa.Engine, worker_id: str, runs: Mapping[str, Callable[[Ticket], None]]
) -> None:
    """Calls each queue's function on a thread, for one ticket at a time. Once per process."""
    DBOS(
        config={
            "name": APPLICATION,
            # With an engine, DBOS reads only the kind of database from the URL.
            "system_database_url": "sqlite:///unused" if is_sqlite(engine) else None,
            "system_database_engine": engine,
            "application_version": APPLICATION_VERSION,
            "executor_id": worker_id,
            "serializer": DBOSPortableJSONSerializer(),
            "run_migrations": False,
            "use_listen_notify": False,
            "log_level": "WARNING",
        }
    )

    @DBOS.workflow(name=WORKFLOWS[SOLVES])
    def run_job(project: str, job_id: str, ticket_id: str) -> None:
        DBOS.run_step({"name": "solve"}, runs[SOLVES], Ticket(project, job_id, ticket_id))

    @DBOS.workflow(name=WORKFLOWS[CAPTURES])
    def run_capture(project: str, job_id: str, ticket_id: str) -> None:
        DBOS.run_step({"name": "capture"}, runs[CAPTURES], Ticket(project, job_id, ticket_id))

    DBOS.listen_queues(list(runs))
    DBOS.launch()


def stop_consuming() -> None:
    """Takes no more tickets, and waits a little for `run` to return."""
    DBOS.destroy(workflow_completion_timeout_sec=STOP_TIMEOUT_S)


def _client(engine: sa.Engine) -> DBOSClient:
    return DBOSClient(
        system_database_engine=engine,
        serializer=DBOSPortableJSONSerializer(),
        application_name=APPLICATION,
        retry_connection_errors=False,
        lazy=True,
    )
