"""The tables. A change here needs a revision in `migrations/versions/`.

Times are seconds since the epoch. Documents are JSON; graphs and plans are gzipped.
"""

import zlib
from typing import Literal, NamedTuple

import sqlalchemy as sa

CHECKSUM_DIGITS = 8

JobKind = Literal["solve", "check", "capture"]
"""A check is a solve that only a study has asked for. The pages show it with that study alone."""

metadata = sa.MetaData()


class PackedGraph(NamedTuple):
    """A checked graph, as the columns of its row."""

    hash: str
    content: bytes
    strategies: int
    title: str = ""


def with_checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}{text}"


class CheckedText(sa.TypeDecorator[str]):
    """Text that is stored after its CRC-32. If the two differ, it reads as the empty string."""

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: str | None, dialect: sa.Dialect) -> str | None:
        return value and with_checksum(value)

    def process_result_value(self, value: object, dialect: sa.Dialect) -> str | None:
        if value is None:
            return None
        text = str(value)[CHECKSUM_DIGITS:]
        return text if with_checksum(text) == value else ""


def _upkeep(table: str) -> list[sa.schema.SchemaItem]:
    """What quotas and expiry need to know of a row."""
    return [
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("used_at_s", sa.Double, nullable=False),
        sa.Index(f"{table}_by_size", "project", "size_bytes"),
        sa.Index(f"{table}_by_use", "used_at_s"),
    ]


graphs = sa.Table(
    "graphs",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),
    # The most that any op has along one mesh axis.
    sa.Column("strategies", sa.BigInteger, nullable=False),
    sa.Column("title", sa.Text, nullable=False, server_default=""),
    *_upkeep("graphs"),
)

plans = sa.Table(
    "plans",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("graph_hash", sa.Text, nullable=False),
    sa.Column("devices", sa.Text, nullable=False),
    sa.Column("peak_bytes", sa.BigInteger, nullable=False),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("summary", CheckedText, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Column("checksum", sa.Text, nullable=False),
    # A solve starts from the plan of its family with the least cost whose bytes fit its budget.
    sa.Column("family", sa.Text, nullable=False),
    sa.Column("needed_bytes", sa.BigInteger, nullable=False),
    sa.Column("cost", sa.Double, nullable=False),
    sa.Column("kind", sa.Text, nullable=False, server_default="solve"),
    *_upkeep("plans"),
    sa.Index("plans_by_graph", "project", "graph_hash", "created_at_s", "id"),
    sa.Index("plans_by_age", "project", "created_at_s", "id"),
    sa.Index("plans_by_family", "project", "family", "cost", "needed_bytes"),
)

# A job that ran to its end is also the cache's entry, so a request that races with the end
# sees one row, open or finished, and never a gap between the two.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("graph_hash", sa.Text, nullable=False),
    sa.Column("cache_key", sa.Text, nullable=False),
    sa.Column("time_limit_s", sa.Double, nullable=False),
    # Counts the jobs of one key and limit.
    sa.Column("generation", sa.Integer, nullable=False),
    sa.Column("request", CheckedText, nullable=False),
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    # The one queue entry that may run the job, and the one worker that may finish it.
    sa.Column("ticket", sa.Text, nullable=False),
    sa.Column("worker", sa.Text),
    sa.Column("runs", sa.Integer, nullable=False),
    # Which requests it answers: one of `cache.CacheScope`, or (null) none.
    sa.Column("answers", sa.Text),
    sa.Column("progress", CheckedText),
    sa.Column("summary", CheckedText),
    sa.Column("plan_id", sa.Text),
    sa.Column("error", CheckedText),
    # The choices of the plan that `progress` shows, from which the job's next run starts.
    sa.Column("warm_start", CheckedText),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("started_at_s", sa.Double),
    sa.Column("finished_at_s", sa.Double),
    # A capture has a request and a summary of its own, and a graph's hash only once it succeeds.
    sa.Column("kind", sa.Text, nullable=False, server_default="solve"),
    *_upkeep("jobs"),
    sa.Index("jobs_by_key", "project", "cache_key", "time_limit_s", "generation", unique=True),
    sa.Index("jobs_by_age", "project", "created_at_s", "id"),
    sa.Index("jobs_by_state", "state", "project"),
    sa.Index("jobs_by_graph", "project", "graph_hash"),
    sa.Index("jobs_by_plan", "project", "plan_id"),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("beats", sa.BigInteger, nullable=False),
    # 1 if it has the torch extra.
    sa.Column("captures", sa.Integer, nullable=False, server_default="0"),
)

# What was asked on a page that takes a series of jobs to answer, and how far that has come.
questions = sa.Table(
    "questions",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("asked", CheckedText, nullable=False),
    sa.Column("course", CheckedText, nullable=False),
    sa.Column("created_at_s", sa.Double, nullable=False),
    *_upkeep("questions"),
    sa.Index("questions_by_age", "project", "created_at_s", "id"),
)

# A revoked token keeps its row, so that revoking the last one does not open the service.
tokens = sa.Table(
    "tokens",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("project", sa.Text, nullable=False),
    sa.Column("digest", sa.Text, nullable=False),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("revoked_at_s", sa.Double),
)

tallies = sa.Table(
    "tallies",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("label", sa.Text, primary_key=True),
    sa.Column("count", sa.BigInteger, nullable=False),
    sa.Column("total", sa.Double, nullable=False),
)
