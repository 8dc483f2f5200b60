"""Bodies in and out. The larger one is, the further from the event loop it is read."""

import asyncio
import contextlib
import functools
import gzip
import hashlib
import io
import os
import tempfile
import zlib
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from typing import IO, Any, TypeVar

import anyio
import anyio.to_process
import anyio.to_thread
from fastapi import Request, Response
from starlette.datastructures import FormData
from starlette.formparsers import MultiPartException, MultiPartParser

from meshplan.adapters.onnx import is_onnx
from meshplan.schemas.document import GZIP_MAGIC
from meshplan.schemas.errors import InputError
from meshplan.service.api.coalescing import SingleFlight
from meshplan.service.db.quotas import BUSY_RETRY_S, Allowance
from meshplan.service.jobs.intake import BodyReader, YamlReader, read_spooled
from meshplan.service.jobs.screening import check_size, is_plainly_within, screen
from meshplan.service.limits import Limits
from meshplan.service.problems import ProblemError

T = TypeVar("T")

# Validation holds the GIL, so a thread helps only up to some tens of milliseconds of it.
LARGEST_ON_LOOP_BYTES = 4 * 1024
LARGEST_IN_THREAD_BYTES = 32 * 1024
READER_PROCESSES = 2
MOST_FILES, MOST_FIELDS = 4, 48
REMEMBERED_BODIES = 1024
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:; "
    "script-src 'self'; connect-src 'self'; "
    "form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def documented_body(schema_name: str) -> dict[str, Any]:
    """The OpenAPI entry of a body that a route reads with `Bodies`."""
    schema = {"$ref": f"#/components/schemas/{schema_name}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def stored_response(request: Request, content: bytes) -> Response:
    """Sends stored, gzipped JSON; as it is, if the caller accepts that."""
    headers = {"Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        headers["Content-Encoding"] = "gzip"
    else:
        content = await anyio.to_thread.run_sync(gzip.decompress, content)
    return Response(content, media_type="application/json", headers=headers)


def html_response(content: bytes, status: int = 200) -> Response:
    """Sends a page, with headers that let it run no script but ours, and call no other host."""
    return Response(content, status, PAGE_HEADERS, media_type="text/html")


class Bodies:
    """Reads the bodies of requests within the limits, each once however many ranks send it."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._uploads = Allowance(limits, "max_upload_bytes", "bytes of uploads under way")
        self._flights: SingleFlight[object, Any] = SingleFlight()
        # A project has one reader at a time, which leaves the others one.
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._screenings: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._readers = anyio.CapacityLimiter(READER_PROCESSES)
        self._read_tiny = functools.lru_cache(REMEMBERED_BODIES)(self._read_in_memory)

    async def read(self, request: Request, project: str, reader: BodyReader[T]) -> T:
        """Passes the body to a function of `intake`. Equal bodies at once are read once."""
        check_size(int(request.headers.get("content-length", 0)), self._limits)
        if request.headers.get("content-type", "").partition(";")[0].endswith("yaml"):
            reader = YamlReader(reader)
        return await self.read_stream(self._pieces(request), project, reader)

    @contextlib.asynccontextmanager
    async def form(self, request: Request, project: str) -> AsyncIterator[FormData]:
        """A page's form, under the limits of any other body. Its files are spooled."""
        if "content-length" not in request.headers or "transfer-encoding" in request.headers:
            raise InputError("A form needs a Content-Length. Send it from the page.")
        check_size(size_bytes := int(request.headers["content-length"]), self._limits)
        parser = MultiPartParser(
            request.headers, self._pieces(request), max_files=MOST_FILES, max_fields=MOST_FIELDS
        )
        with self._uploads.holding(project, size_bytes):
            try:
                form = await parser.parse()
            except (MultiPartException, KeyError, ValueError) as error:
                raise InputError(f"The form is damaged ({error}). Send it from the page.") from None
            try:
                yield form
            finally:
                await form.close()

    async def read_stream(
        self, chunks: AsyncIterator[bytes], project: str, reader: BodyReader[T]
    ) -> T:
        head = b""
        async for chunk in chunks:
            head += chunk
            if len(head) > LARGEST_IN_THREAD_BYTES:
                break
        result: T
        if _is_within(head, LARGEST_ON_LOOP_BYTES):
            result = self._read_tiny(project, reader, head)
        elif _is_within(head, LARGEST_IN_THREAD_BYTES):
            result = await self._flights.run(
                (project, reader, head), lambda: self._read_in_thread(project, reader, head)
            )
        else:
            result = await self._read_large(project, reader, head, chunks)
        return result

    async def read_stored(self, project: str, reader: BodyReader[T], content: bytes) -> T:
        """Passes what the store holds to a function, in a process and under a body's limits."""
        with _spool() as spool:
            spool.write(content)
            spool.flush()
            return await self._read_in_process(project, reader, spool)

    async def _pieces(self, request: Request) -> AsyncGenerator[bytes, None]:
        """A body's pieces, with a timeout: a host that dies in mid-upload closes nothing."""
        stream = request.stream()
        while True:
            try:
                async with asyncio.timeout(self._limits.max_read_s):
                    piece = await anext(stream, None)
            except TimeoutError:
                cure = f"Send it again. {self._limits.advice('max_read_s')}"
                raise InputError(f"The body stopped arriving. {cure}") from None
            if piece is None:
                return
            yield piece

    def _read_in_memory(self, project: str, reader: BodyReader[Any], body: bytes) -> Any:
        """Reads a small body. The memo's key has the project, so timing gives no other's away."""
        if not is_plainly_within(body, self._limits):
            screen(io.BytesIO(body), self._limits)
        return reader(body, self._limits)

    async def _read_in_thread(self, project: str, reader: BodyReader[Any], body: bytes) -> Any:
        return await anyio.to_thread.run_sync(self._read_in_memory, project, reader, body)

    async def _read_large(
        self, project: str, reader: BodyReader[Any], head: bytes, rest: AsyncIterator[bytes]
    ) -> Any:
        digest = hashlib.sha256()
        with (
            _spool() as spool,
            contextlib.ExitStack() as held,
        ):
            chunk: bytes | None = head
            while chunk is not None:
                check_size(spool.tell() + len(chunk), self._limits)
                held.enter_context(self._uploads.holding(project, len(chunk)))
                digest.update(chunk)
                spool.write(chunk)
                chunk = await anext(rest, None)
            spool.flush()
            return await self._flights.run(
                (project, reader, digest.digest()),
                lambda: self._read_in_process(project, reader, spool),
            )

    async def _read_in_process(self, project: str, reader: BodyReader[T], spool: IO[bytes]) -> T:
        limits = self._limits
        async with self._screenings[project]:
            await anyio.to_thread.run_sync(screen, spool, limits)
        async with self._turns[project]:
            try:
                async with self._readers:
                    with anyio.fail_after(limits.max_read_s):
                        return await anyio.to_process.run_sync(
                            read_spooled, reader, _path_of(spool), limits, cancellable=True
                        )
            except (TimeoutError, MemoryError) as error:
                name = "max_read_s" if isinstance(error, TimeoutError) else "max_read_bytes"
                cause = "Checking the body takes too much time or memory."
                raise InputError(f"{cause} {limits.advice(name)}") from None
            except anyio.BrokenWorkerProcess:
                cause = "The process that was checking the body died, perhaps for want of memory."
                raise ProblemError("unavailable", cause, BUSY_RETRY_S) from None


def _spool() -> IO[bytes]:
    """A file that has no name if another process can do without, so that a kill leaves nothing."""
    make = tempfile.TemporaryFile if os.path.isdir("/proc/self/fd") else tempfile.NamedTemporaryFile
    return make(prefix="meshplan-")


def _path_of(spool: IO[bytes]) -> str:
    return spool.name if isinstance(spool.name, str) else f"/proc/{os.getpid()}/fd/{spool.fileno()}"


def _is_within(body: bytes, size_bytes: int) -> bool:
    """Whether the body is this small both before and after gzip. Damaged gzip data is not.

    Nor is ONNX, in which a few bytes of functions can stand for any number of nodes.
    """
    if len(body) <= size_bytes and body.startswith(GZIP_MAGIC):
        try:
            body = gzip.GzipFile(fileobj=io.BytesIO(body)).read(size_bytes + 1)
        except (OSError, EOFError, zlib.error):
            return False
    return len(body) <= size_bytes and not is_onnx(body)
