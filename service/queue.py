"""The durable queue, and the only module that knows DBOS. It carries ids, never documents."""

from collections.abc import Callable
from typing import NamedTuple

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from meshplan.schemas.job import MAX_PRIORITY

APPLICATION = "meshplan"
QUEUE = "solves"
WORKFLOW = "run_job"
# DBOS would use a hash of the code, and strand every queued job at an upgrade.
APPLICATION_VERSION = "1"
POLL_INTERVAL_S = 0.1
STOP_TIMEOUT_S = 10


class Ticket(NamedTuple):
    """A job's place in the queue. A job that gets a new ticket ignores its old ones."""

    project: str
    job_id: str
    id: str


def migrate_queue(database_url: str) -> None:
    DBOS.migrate(database_url)


class Queue:
    """The end at which jobs go in."""

    def __init__(self, engine: sa.Engine) -> None:
        self._client = DBOSClient(
            system_database_engine=engine,
            serializer=DBOSPortableJSONSerializer(),
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def put(self, transaction: sa.Connection, ticket: Ticket, priority: int) -> None:
        """Commits with the job's own row, so that neither can exist without the other."""
        options: EnqueueOptions = {
            "queue_name": QUEUE,
            "workflow_name": WORKFLOW,
            "workflow_id": ticket.id,
            "app_version": APPLICATION_VERSION,
            "priority": 1 + MAX_PRIORITY - priority,  # DBOS runs the lowest first, from 1.
        }
        self._client.enqueue_in_transaction(transaction, options, *ticket)


def start_consuming(database_url: str, worker_id: str, run: Callable[[Ticket], None]) -> None:
    """Calls `run` on a background thread, for one ticket at a time. Once per process."""
    DBOS(
        config={
            "name": APPLICATION,
            "system_database_url": database_url,
            "application_version": APPLICATION_VERSION,
            "executor_id": worker_id,
            "serializer": DBOSPortableJSONSerializer(),
            "run_migrations": False,
            "log_level": "WARNING",
        }
    )

    @DBOS.workflow(name=WORKFLOW)
    def run_job(project: str, job_id: str, ticket_id: str) -> None:
        DBOS.run_step({"name": "solve"}, run, Ticket(project, job_id, ticket_id))

    DBOS.listen_queues([QUEUE])
    DBOS.launch()
    DBOS.register_queue(QUEUE, worker_concurrency=1, polling_interval_sec=POLL_INTERVAL_S)


def requeue_tickets_of(worker_id: str) -> None:
    """Puts back what a dead worker had taken. Only a consuming process can call this."""
    DBOS.recover_workflows([worker_id])


def stop_consuming() -> None:
    """Takes no more tickets, and waits a little for `run` to return."""
    DBOS.destroy(workflow_completion_timeout_sec=STOP_TIMEOUT_S)
