"""Captures as the API sees them. Each is a row of `jobs`, queued and swept as any other."""

from datetime import UTC, datetime
from importlib.metadata import version
from importlib.util import find_spec

import sqlalchemy as sa

from meshplan.schemas.capture import CaptureJob, CaptureRequest
from meshplan.schemas.document import Record, content_hash
from meshplan.schemas.graph import Capture
from meshplan.schemas.job import Problem
from meshplan.service.db.cache import JobRow, shared_job
from meshplan.service.db.connections import locked
from meshplan.service.db.expiry import is_use_news, record_use
from meshplan.service.db.tables import jobs, workers
from meshplan.service.jobs.lifecycle import Jobs
from meshplan.service.problems import ProblemError
from meshplan.service.settings import Settings
from meshplan.solver import PLANNER_VERSION

NO_TIME_LIMIT_S = 0.0
MISSING_EXTRA = (
    "No worker of this service has PyTorch, which capturing a model needs. On a worker's host, run "
    "`pip install 'meshplan[torch]'` (in a clone, `make install`) and start it again. Or run "
    "`meshplan capture` where PyTorch is, and upload the graph."
)


class Captured(Record):
    """What a capture's row holds in place of a summary."""

    graph_hash: str
    capture: Capture | None = None
    warnings: tuple[str, ...] = ()


def has_torch_extra() -> bool:
    return all(map(find_spec, ("torch", "transformers")))


class Captures:
    """Finds or queues the capture of a checked request."""

    def __init__(self, engine: sa.Engine, settings: Settings) -> None:
        self._engine = engine
        self._settings = settings
        self.jobs = Jobs(engine, settings, "capture")

    def are_possible(self) -> bool:
        """Whether a worker can capture. This process speaks for those that are still to start."""
        with self._engine.connect() as connection:
            able = connection.scalars(sa.select(workers.c.captures)).all()
        return any(able) or (has_torch_extra() and bool(self._settings.workers or not able))

    def submit(self, project: str, asked: CaptureRequest) -> JobRow:
        key = capture_key(asked)
        if row := self._shared(self.jobs.with_keys([(project, key)])[project, key]):
            if row.state == "succeeded" and is_use_news(row.used_at_s, self._settings):
                record_use(self._engine, jobs, project=project, id=row.id)
            return row
        if not self.are_possible():
            raise ProblemError("missing-extra", MISSING_EXTRA)
        with locked(self._engine, project) as transaction:
            return self._shared(self.jobs.with_key_in(transaction, project, key)) or (
                self.jobs.create(
                    transaction, project, key, NO_TIME_LIMIT_S, asked.model_dump_json()
                )
            )

    def _shared(self, earlier: list[JobRow]) -> JobRow | None:
        return shared_job(earlier, NO_TIME_LIMIT_S, self._settings.remember_failure_s)


def capture_key(asked: CaptureRequest) -> str:
    """The hash of all that decides a graph. The name only goes into its title."""
    content = asked.model_dump(mode="json", exclude={"name"})
    return content_hash({"capture": content, "versions": [version("meshplan"), PLANNER_VERSION]})


def capture_document(row: JobRow) -> CaptureJob:
    def moment(at_s: float | None) -> datetime | None:
        return None if at_s is None else datetime.fromtimestamp(at_s, UTC)

    found = Captured.model_validate_json(row.summary) if row.summary else None
    return CaptureJob(
        id=row.id,
        state=row.state,
        request=CaptureRequest.model_validate_json(row.request),
        graph_hash=found.graph_hash if found else None,
        capture=found.capture if found else None,
        warnings=found.warnings if found else (),
        error=Problem.model_validate_json(row.error) if row.error else None,
        created_at=datetime.fromtimestamp(row.created_at_s, UTC),
        started_at=moment(row.started_at_s),
        finished_at=moment(row.finished_at_s),
    )
