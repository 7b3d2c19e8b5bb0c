"""Reading the image files in a request's body, in memory and within limits. No path or URL is ever opened."""

import asyncio
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import NamedTuple

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from pipeline.server.limits import RequestLimits, ReserveFunction

_FILES_FIELD = "files"
_EXPECTED_BODY = f"expected one image file's bytes, or multipart/form-data with files in the field {_FILES_FIELD!r}"


class Upload(NamedTuple):
    name: str | None
    """The client's file name, which is only echoed. None for a plain body."""
    content: bytes


class _UploadParser(MultiPartParser):
    spool_max_size = sys.maxsize  # nothing is written to disk

    def __init__(self, headers: Headers, stream: AsyncGenerator[bytes], max_part_count: int) -> None:
        super().__init__(headers, stream)
        self.is_complete = False
        self._max_part_count = max_part_count

    def on_part_begin(self) -> None:
        if len(self.items) >= self._max_part_count:
            raise HTTPException(413, f"The request is over the limit of {self._max_part_count} files.")
        super().on_part_begin()

    def on_end(self) -> None:
        self.is_complete = True


async def read_uploads(request: Request, limits: RequestLimits, reserve: ReserveFunction) -> list[Upload]:
    """Return at least one upload, or raise an `HTTPException` that states the cause."""
    declared_length = request.headers.get("content-length", "")
    if declared_length.isdecimal():
        _check_body_size(int(declared_length), limits)
    try:
        async with (
            asyncio.timeout(limits.upload_timeout_seconds),
            aclosing(_stream_body(request, limits, reserve)) as body,
        ):
            if request.headers.get("content-type", "").lower().startswith("multipart/"):
                uploads = await _parse_multipart(_UploadParser(request.headers, body, limits.max_files))
            else:
                content = b"".join([chunk async for chunk in body])
                uploads = [Upload(None, content)] if content else []
    except TimeoutError:
        detail = f"The body did not arrive within {limits.upload_timeout_seconds:g} seconds."
        raise HTTPException(408, detail, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise HTTPException(400, "The connection closed before the body was complete.") from None
    if not uploads:
        raise HTTPException(422, f"The request holds no image: {_EXPECTED_BODY}.")
    reserve("images", len(uploads))
    return uploads


async def _stream_body(request: Request, limits: RequestLimits, reserve: ReserveFunction) -> AsyncGenerator[bytes]:
    byte_count = 0
    async for chunk in request.stream():
        byte_count += len(chunk)
        _check_body_size(byte_count, limits)
        reserve("bytes", len(chunk))
        yield chunk


def _check_body_size(byte_count: int, limits: RequestLimits) -> None:
    if byte_count > limits.max_bytes:
        raise HTTPException(413, f"The body is over the limit of {limits.max_bytes:,} bytes.")


async def _parse_multipart(parser: _UploadParser) -> list[Upload]:
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, f"Invalid multipart body: {error.message}") from None
    if not parser.is_complete:  # the parser would drop the last file silently
        raise HTTPException(400, "Invalid multipart body: it ends before its closing boundary.")
    uploads = []
    for field_name, value in form.multi_items():
        if field_name != _FILES_FIELD or isinstance(value, str):
            kind = "text" if isinstance(value, str) else "file"
            raise HTTPException(422, f"Unexpected {kind} field {field_name[:100]!r}: {_EXPECTED_BODY}.")
        uploads.append(Upload(value.filename, await value.read()))
        await value.close()
    return uploads
