"""Sending a stored blob, with an ETag and byte ranges (RFC 9110)."""

import re
from collections.abc import AsyncIterator

from fastapi import HTTPException, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import Headers

from api_schemas.jobs import BlobInfo
from store.blobs import Blobs

ZIP_MEDIA_TYPE = "application/zip"


async def zip_response(blobs: Blobs, blob: BlobInfo, file_name: str, asked: Headers) -> Response:
    """Raises MissingBlob, before anything is sent, if the blob is no longer stored."""
    etag = f'"{blob.digest}"'
    headers = {"ETag": etag, "Accept-Ranges": "bytes", "Content-Disposition": f'attachment; filename="{file_name}"'}
    if {etag, "*"} & {tag.strip().removeprefix("W/") for tag in asked.get("if-none-match", "").split(",")}:
        return Response(status_code=304, headers=headers)

    part = _asked_range(asked.get("range", ""), blob.size) if asked.get("if-range", etag) == etag else None
    start, stop = part or (0, blob.size)
    status = 206 if part else 200
    headers["Content-Length"] = str(stop - start)
    if part:
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{blob.size}"

    chunks = blobs.stream(blob.digest, start, stop)
    first = await anext(chunks)
    if len(first) == stop - start:
        await chunks.aclose()
        return Response(first, status, headers, ZIP_MEDIA_TYPE)

    async def body() -> AsyncIterator[bytes]:
        yield first
        async for chunk in chunks:
            yield chunk

    return StreamingResponse(body(), status, headers, ZIP_MEDIA_TYPE)


def _asked_range(header: str, size: int) -> tuple[int, int] | None:
    """Start and stop of a single range. Any other header is ignored, as the RFC allows."""
    match = re.fullmatch(r"bytes=([0-9]{0,20})-([0-9]{0,20})", header.strip())
    first, last = match.groups() if match else ("", "")
    if not (first or last) or (first and last and int(last) < int(first)):
        return None
    if first:
        start, stop = int(first), min(int(last) + 1, size) if last else size
    else:
        start, stop = max(0, size - int(last)), size
    if start >= stop:
        raise HTTPException(416, f"the artifact has {size} bytes", {"Content-Range": f"bytes */{size}"})
    return start, stop
