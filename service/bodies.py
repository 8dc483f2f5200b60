"""Bodies in and out: gzip, the size limit, and keeping large ones off the event loop."""

import gzip
import io
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

import anyio.to_process
import anyio.to_thread
from fastapi import Request, Response

from meshplan.schemas.document import GZIP_MAGIC
from meshplan.schemas.errors import InputError
from meshplan.schemas.units import format_bytes
from meshplan.service.problems import ProblemError

T = TypeVar("T")

# Validation holds the GIL, so above some tens of milliseconds of it a thread is not enough.
LARGEST_BODY_IN_THREAD_BYTES = 128 * 1024


def documented_body(schema_name: str) -> dict[str, Any]:
    """The OpenAPI entry of a body that a route reads with `read_body`."""
    schema = {"$ref": f"#/components/schemas/{schema_name}"}
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}


async def read_body(request: Request, reader: Callable[[bytes], T], max_bytes: int) -> T:
    """Passes the body, gunzipped if need be, to a function of `intake`."""
    received = bytearray()
    async for chunk in request.stream():
        received += chunk
        _check_size(len(received), max_bytes)
    body = bytes(received)
    if body.startswith(GZIP_MAGIC):
        body = await anyio.to_thread.run_sync(_gunzip, body, max_bytes)
    if len(body) <= LARGEST_BODY_IN_THREAD_BYTES:
        return await anyio.to_thread.run_sync(reader, body)
    return await anyio.to_process.run_sync(reader, body)


def stored_response(request: Request, content: bytes) -> Response:
    """Sends stored, gzipped JSON; as it is, if the caller accepts that."""
    headers = {"Vary": "Accept-Encoding"}
    if "gzip" in request.headers.get("Accept-Encoding", ""):
        headers["Content-Encoding"] = "gzip"
    else:
        content = gzip.decompress(content)
    return Response(content, media_type="application/json", headers=headers)


def _gunzip(body: bytes, max_bytes: int) -> bytes:
    try:
        plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(max_bytes + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"The gzip data is damaged ({error}). Send it again.") from None
    _check_size(len(plain), max_bytes)
    if plain.startswith(GZIP_MAGIC):  # The readers would gunzip it, with no limit.
        raise InputError("The body is gzipped twice. Compress it once.")
    return plain


def _check_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise ProblemError(
            "too-large",
            f"The body is over the limit of {format_bytes(max_bytes)}, before or after gzip. "
            "The operator can raise MESHPLAN_MAX_BODY_BYTES.",
        )
