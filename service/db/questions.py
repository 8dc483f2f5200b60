"""The questions of the pages: what was asked, and how far its series of jobs has come."""

import time
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa
from pydantic import Field

from meshplan.schemas.capture import CaptureRequest
from meshplan.schemas.document import Record, content_hash
from meshplan.schemas.graph import Capture
from meshplan.schemas.studies import Frontier, SetupSearch
from meshplan.schemas.summary import Remedy, RemedyKind
from meshplan.service.db.connections import locked, upsert
from meshplan.service.db.quotas import require_storage
from meshplan.service.db.tables import questions
from meshplan.service.limits import Limits

ID_DIGITS = 32


class Asked(Record):
    """A question. Its graph is stored, or is to come from a capture."""

    kind: Literal["search", "longest", "frontier", "what-fits"]
    title: str
    devices: str
    graph_hash: str | None = None
    capture: CaptureRequest | None = None
    body: dict[str, Any] = Field(default_factory=dict)
    """The study's request, but for its graph."""
    refused_job: str | None = None
    form: dict[str, str] = Field(default_factory=dict)
    """What was typed, so that it can be changed and asked again."""


class Course(Record):
    """How a question stands."""

    state: Literal["open", "done", "stopped", "failed"] = "open"
    error: str = ""
    warnings: tuple[str, ...] = ()
    capture_id: str | None = None
    length: int | None = None
    """In a search for the longest sequence, the one at hand."""
    graph_hash: str | None = None
    capture: Capture | None = None
    """Models of one shape share their graph and plans, but each has a launch of its own."""
    jobs: tuple[str, ...] = ()
    search: SetupSearch | None = None
    frontier: Frontier | None = None
    remedies: tuple[Remedy, ...] = ()
    fruitless: tuple[RemedyKind, ...] = ()


class Question(NamedTuple):
    """A row of `questions`."""

    id: str
    asked: Asked
    course: Course
    created_at_s: float
    stored_course: str

    @classmethod
    def of(cls, row: sa.Row[Any]) -> "Question | None":
        """None if the question is damaged. A damaged course starts again."""
        if not row.asked:
            return None
        course = Course.model_validate_json(row.course) if row.course else Course()
        return cls(
            row.id, Asked.model_validate_json(row.asked), course, row.created_at_s, row.course
        )


class Questions:
    """The stored questions. Equal ones have one row."""

    def __init__(self, engine: sa.Engine, limits: Limits) -> None:
        self._engine = engine
        self._limits = limits

    def ask(self, project: str, asked: Asked, course: Course) -> str:
        """Stores a question, or starts it again; the cache then has most of its answers."""
        name = content_hash(asked.model_dump(mode="json", exclude={"form"}))[:ID_DIGITS]
        text, now_s = asked.model_dump_json(), time.time()
        row = {"asked": text, "course": course.model_dump_json(), "size_bytes": len(text)}
        fresh = row | {"created_at_s": now_s, "used_at_s": now_s}
        with locked(self._engine, project) as transaction:
            require_storage(transaction, project, len(text), self._limits)
            insert = upsert(transaction, questions).values(project=project, id=name, **fresh)
            transaction.execute(
                insert.on_conflict_do_update(index_elements=questions.primary_key, set_=fresh)
            )
        return name

    def get(self, project: str, name: str) -> Question | None:
        with self._engine.connect() as connection:
            row = connection.execute(questions.select().filter_by(project=project, id=name)).first()
        return Question.of(row) if row else None

    def record(self, project: str, question: Question, course: Course) -> bool:
        """Replaces the course that was read, unless another process or a caller has since."""
        text = course.model_dump_json()
        size_bytes = len(text) + len(question.asked.model_dump_json())
        update = questions.update().filter_by(project=project, id=question.id)
        if question.stored_course:
            update = update.filter_by(course=question.stored_course)
        with self._engine.begin() as transaction:
            values = {"course": text, "size_bytes": size_bytes, "used_at_s": time.time()}
            return transaction.execute(update.values(values)).rowcount > 0

    def naming(self, project: str, name: str) -> Question | None:
        """The latest question whose course names this job or plan."""
        names_it = sa.type_coerce(questions.c.course, sa.Text).contains(
            f'"{name}"', autoescape=True
        )
        query = questions.select().filter_by(project=project).where(names_it)
        with self._engine.connect() as connection:
            row = connection.execute(
                query.order_by(questions.c.created_at_s.desc()).limit(1)
            ).first()
        return Question.of(row) if row else None
