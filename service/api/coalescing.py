"""The ways in which hundreds of requests at once share their work."""

import asyncio
import itertools
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Collection, Hashable, Mapping
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

LARGEST_BATCH = 500


class SingleFlight(Generic[K, V]):
    """Shares one run of some work among all who ask with its key while it is under way."""

    def __init__(self) -> None:
        self._flights: dict[K, asyncio.Future[V]] = {}

    async def run(self, key: K, work: Callable[[], Awaitable[V]]) -> V:
        if key not in self._flights:
            self._flights[key] = asyncio.ensure_future(work())
            self._flights[key].add_done_callback(lambda _: self._flights.pop(key))
        return await asyncio.shield(self._flights[key])


class Memo(Generic[K, V]):
    """A `SingleFlight` that also remembers the results that were last asked for."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._flights: SingleFlight[K, V] = SingleFlight()
        self._results: OrderedDict[K, V] = OrderedDict()

    async def get(self, key: K, work: Callable[[], Awaitable[V]]) -> V:
        result = self._results.pop(key, None) or await self._flights.run(key, work)
        self.put(key, result)
        return result

    def put(self, key: K, result: V) -> None:
        self._results[key] = result
        if len(self._results) > self._size:
            self._results.popitem(last=False)


class Batcher(Generic[K, V]):
    """Reads the keys of all who are asking in one call, on a thread. Nothing is kept.

    A read begins after its callers have asked, so none of them sees an older state.
    """

    def __init__(self, read: Callable[[Collection[K]], Mapping[K, V]]) -> None:
        self._read = read
        self._asked: dict[K, list[asyncio.Future[V | None]]] = {}
        self._reader: asyncio.Task[None] | None = None

    def get(self, key: K) -> Awaitable[V | None]:
        answer: asyncio.Future[V | None] = asyncio.get_running_loop().create_future()
        self._asked.setdefault(key, []).append(answer)
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read_all())
        return answer

    async def _read_all(self) -> None:
        while keys := list(itertools.islice(self._asked, LARGEST_BATCH)):
            batch = [(key, answer) for key in keys for answer in self._asked.pop(key)]
            try:
                found = await asyncio.to_thread(self._read, keys)
            except Exception as error:
                for _, answer in batch:
                    if not answer.done():
                        answer.set_exception(error)
            else:
                for key, answer in batch:
                    if not answer.done():
                        answer.set_result(found.get(key))
