"""HTTP calls that cost their sender little, so that a measurement is of the server."""

import asyncio
import contextlib
import itertools
import re
import time

CONNECTIONS = 32


class Line:
    """One connection to a port on loopback."""

    def __init__(self, reader, writer) -> None:
        self._reader, self._writer = reader, writer

    @classmethod
    @contextlib.asynccontextmanager
    async def many(cls, ports, count):
        ends = itertools.islice(itertools.cycle(ports), count)
        lines = [cls(*await asyncio.open_connection("127.0.0.1", port)) for port in ends]
        try:
            yield lines
        finally:
            for line in lines:
                line._writer.close()

    async def call(self, method: str, path: str, body: bytes = b"") -> bytes:
        head = f"{method} {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept-Encoding: gzip\r\n"
        self._writer.write(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
        reply = await self._reader.readuntil(b"\r\n\r\n")
        content = await self._reader.readexactly(
            int(re.search(rb"content-length: (\d+)", reply)[1])
        )
        assert reply.startswith(b"HTTP/1.1 2"), reply + content
        return content


async def rate_per_s(port: int, calls, duration_s: float) -> float:
    """`calls` yields the arguments of `Line.call`."""

    async def count(line) -> int:
        for done in itertools.count():
            if time.perf_counter() > began + duration_s:
                return done
            await line.call(*next(calls))

    async with Line.many([port], CONNECTIONS) as lines:
        began = time.perf_counter()
        return sum(await asyncio.gather(*map(count, lines))) / (time.perf_counter() - began)
