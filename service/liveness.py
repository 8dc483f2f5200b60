"""Notices dead workers, which DBOS does not. It counts sweeps and compares no clocks."""

from collections import Counter
from collections.abc import Callable

import sqlalchemy as sa

from meshplan.service.tables import workers

SILENT_SWEEPS = 5


class Liveness:
    """One worker's own heartbeat, and its watch on the others'."""

    def __init__(self, engine: sa.Engine, worker_id: str) -> None:
        self._engine = engine
        self._worker_id = worker_id
        self._sightings: Counter[tuple[str, int]] = Counter()

    def beat(self) -> None:
        update = workers.update().filter_by(id=self._worker_id).values(beats=workers.c.beats + 1)
        with self._engine.begin() as transaction:
            if not transaction.execute(update).rowcount:
                transaction.execute(workers.insert().values(id=self._worker_id, beats=0))

    def sweep(self, on_dead: Callable[[str], None]) -> None:
        query = workers.select().where(workers.c.id != self._worker_id)
        with self._engine.connect() as connection:
            seen = [(row.id, row.beats) for row in connection.execute(query)]
        self._sightings = Counter({sighting: self._sightings[sighting] + 1 for sighting in seen})
        for (worker_id, beats), sweeps in self._sightings.items():
            if sweeps > SILENT_SWEEPS:
                on_dead(worker_id)
                with self._engine.begin() as transaction:
                    transaction.execute(workers.delete().filter_by(id=worker_id, beats=beats))
