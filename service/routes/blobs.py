"""/v1/blobs: large modules and their data files, uploaded once and then named by their digest."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Path, Request, Response

from api_schemas.jobs import DIGEST_PATTERN, BlobInfo
from service.bodies import BLOB_REMEDY, limited
from service.context import context_of
from service.submitting import store_blob

router = APIRouter(prefix="/v1/blobs", tags=["blobs"])

DigestInPath = Annotated[str, Path(pattern=DIGEST_PATTERN)]


@router.head("/{digest}", response_class=Response)
async def find_blob(request: Request, digest: DigestInPath) -> Response:
    """200, with the blob's size as Content-Length, if it is stored."""
    if (size := await context_of(request).store.blobs.size(digest)) is None:
        raise HTTPException(404, f"there is no blob {digest}")
    return Response(headers={"Content-Length": str(size)})


@router.put(
    "/{digest}",
    status_code=201,
    openapi_extra={"requestBody": {"required": True, "content": {"application/octet-stream": {}}}},
)
async def put_blob(request: Request, digest: DigestInPath) -> BlobInfo:
    """Store the body, which must have this digest."""
    context = context_of(request)
    body = limited(request, context.settings.max_blob_size, BLOB_REMEDY).stream()
    return await store_blob(context, body, digest, int(request.headers.get("content-length", 0)))
