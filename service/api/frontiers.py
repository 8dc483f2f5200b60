"""Frontiers as series of ordinary jobs. The caller names those so far, so nothing else is kept."""

from collections.abc import Sequence

from meshplan.schemas.studies import Frontier
from meshplan.schemas.summary import Summary
from meshplan.service.db.cache import cache_key
from meshplan.service.jobs.intake import Submission
from meshplan.service.jobs.lifecycle import Jobs, document
from meshplan.solver.studies.frontier import frontier_of, next_request


def advance(
    jobs: Jobs, project: str, first: Submission, solves: int, job_ids: Sequence[str]
) -> Frontier:
    """Follows the named jobs, and submits the next that is due. A failed one ends the frontier."""
    rows = jobs.with_ids([(project, job_id) for job_id in job_ids]).values()
    named = {row.cache_key: row for row in rows}
    done: list[Summary] = []
    used: list[str] = []
    job = None
    while request := next_request(first.request, done, solves):
        key = cache_key(request)
        row = named.get(key) or jobs.submit(project, Submission(request, key, first.priority))[0]
        job = document(row)
        used.append(job.id)
        if job.summary is None:
            break
        done.append(job.summary)
    assert job is not None
    found = frontier_of(first.request, done, job.ended)
    warnings = found.warnings
    if job.ended and job.summary is None:
        cause = f"failed: {job.error.detail}" if job.error else "was cancelled."
        warnings += (f"The frontier is cut short, since solve {len(used)} {cause}",)
    return found.model_copy(update={"jobs": tuple(used), "warnings": warnings})
