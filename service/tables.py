"""The tables. A change here needs a revision in `migrations/versions/`.

Times are seconds since the epoch. Documents are JSON; graphs and plans are gzipped.
"""

import sqlalchemy as sa

metadata = sa.MetaData()

graphs = sa.Table(
    "graphs",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("hash", sa.Text, primary_key=True),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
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
    sa.Column("summary", sa.Text, nullable=False),
    sa.Column("content", sa.LargeBinary, nullable=False),
    sa.Index("plans_by_graph", "project", "graph_hash", "created_at_s", "id"),
)

# A job that ran to its end is also the cache's entry, so a request that races with the end
# sees one row, open or finished, and never a gap between the two.
jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("project", sa.Text, primary_key=True),
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("cache_key", sa.Text, nullable=False),
    sa.Column("time_limit_s", sa.Double, nullable=False),
    # Counts the jobs of one key and limit. Two racing submissions collide on it.
    sa.Column("generation", sa.Integer, nullable=False),
    sa.Column("request", sa.Text, nullable=False),
    sa.Column("priority", sa.Integer, nullable=False),
    sa.Column("state", sa.Text, nullable=False),
    # The one queue entry that may run the job, and the one worker that may finish it.
    sa.Column("ticket", sa.Text, nullable=False),
    sa.Column("worker", sa.Text),
    sa.Column("runs", sa.Integer, nullable=False),
    # Which requests the result answers: "any", those "within_limit", or (null) none.
    sa.Column("answers", sa.Text),
    sa.Column("progress", sa.Text),
    sa.Column("summary", sa.Text),
    sa.Column("plan_id", sa.Text),
    sa.Column("error", sa.Text),
    sa.Column("created_at_s", sa.Double, nullable=False),
    sa.Column("started_at_s", sa.Double),
    sa.Column("finished_at_s", sa.Double),
    sa.Index("jobs_by_key", "project", "cache_key", "time_limit_s", "generation", unique=True),
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("beats", sa.BigInteger, nullable=False),
)
