"""/v1/jobs: submitting a module, following its job, and fetching what came of it."""

import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import StringConstraints
from redis import RedisError

from api_schemas.diagnostics import CompileError
from api_schemas.jobs import Job, JobPage, JobState
from service import submitting
from service.bodies import job_request
from service.context import context_of
from service.downloads import ZIP_MEDIA_TYPE, blob_response
from store import keys
from store.errors import MissingBlob

logger = logging.getLogger(__name__)

_LONGEST_WAIT_SECONDS = 300
_MOST_LABELS = 32

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])

_FILE_SCHEMA = {"type": "string", "format": "binary", "contentMediaType": "application/octet-stream"}
_FORM_SCHEMA = {
    "type": "object",
    "required": ["module"],
    "properties": {
        "module": _FILE_SCHEMA,
        "files": {"type": "array", "items": _FILE_SCHEMA, "description": "External data, each under its file name."},
        **{name: {"type": "string"} for name in ("mesh", "target", "options", "name", "labels")},
    },
}
_JOB_BODY = {
    "required": True,
    "content": {
        "application/json": {"schema": {"$ref": "#/components/schemas/JobRequest"}},
        "multipart/form-data": {"schema": _FORM_SCHEMA},
    },
}
_IDEMPOTENCY_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "description": "Any text. A request that is sent again with the same key gets the same job.",
    "schema": {"type": "string"},
}
_CACHE_HIT: dict[int | str, dict[str, Any]] = {
    200: {"model": Job, "description": "A cache hit: the job has succeeded already"}
}


async def find_job(request: Request, job_id: str) -> Job:
    if (job := await context_of(request).store.jobs.get(job_id)) is None:
        raise _no_job(job_id)
    return job


def _no_job(job_id: str) -> HTTPException:
    return HTTPException(404, f"there is no job {job_id[:64]!r}, or it has expired")


def _accepted(job: Job) -> Response:
    headers = {"Location": f"{router.prefix}/{job.id}"}
    return Response(job.model_dump_json(), 200 if job.cached else 202, headers, "application/json")


@router.post(
    "",
    status_code=202,
    response_model=Job,
    responses=_CACHE_HIT,
    openapi_extra={"requestBody": _JOB_BODY, "parameters": [_IDEMPOTENCY_KEY]},
)
async def submit_job(request: Request) -> Response:
    """Compile a module. One that does not compile is accepted too, and becomes a failed job with diagnostics."""
    context = context_of(request)
    async with job_request(request, context.settings) as (asked, enclosed):
        return _accepted(await submitting.submit(context, asked, enclosed, request.headers.get("idempotency-key")))


@router.get("")
async def list_jobs(
    request: Request,
    state: JobState | None = None,
    name: str | None = None,
    label: Annotated[
        tuple[Annotated[str, StringConstraints(pattern="=")], ...], Query(description="KEY=VALUE; all must match.")
    ] = (),
    search: Annotated[
        str, Query(max_length=256, description="A part of the id, the name, the target or a label, in any case.")
    ] = "",
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> JobPage:
    """Jobs, newest first. A filtered page may be short or empty: the list goes on until `next_cursor` is null."""
    labels = [pair.split("=", 1) for pair in label]

    def wanted(job: Job) -> bool:
        has_labels = all(job.labels.get(key) == value for key, value in labels)
        texts = job.id, job.name or "", job.target, *map("=".join, job.labels.items())
        is_found = any(search.casefold() in text.casefold() for text in texts)
        return has_labels and is_found and state in (None, job.state) and name in (None, job.name)

    indexes = [keys.jobs_labelled(pair) for pair in label[:_MOST_LABELS]]
    indexes += ([keys.jobs_in(state)] if state else []) + ([] if name is None else [keys.jobs_named(name)])
    return await context_of(request).store.jobs.page(wanted, limit, int(cursor) if cursor else None, indexes)


@router.get("/{job_id}")
async def get_job(
    request: Request,
    job_id: str,
    wait: Annotated[
        float, Query(ge=0, allow_inf_nan=False, description="Hold the reply until the job ends, at most this long.")
    ] = 0,
) -> Job:
    job = await find_job(request, job_id)
    if wait and not job.ended:
        async for latest in context_of(request).store.jobs.follow(job, min(wait, _LONGEST_WAIT_SECONDS)):
            job = latest
    return job


@router.post("/{job_id}/cancel")
async def cancel_job(request: Request, job_id: str) -> Job:
    """End a job that is queued or running. Its compile stops, unless another job shares it."""
    if (job := await context_of(request).store.jobs.cancel(job_id)) is None:
        raise _no_job(job_id)
    if job.state != "cancelled":
        raise HTTPException(409, f"the job has {job.state} already")
    logger.info("cancelled", extra={"job": job.id, "build": job.build})
    return job


@router.post(
    "/{job_id}/retry",
    status_code=202,
    response_model=Job,
    responses=_CACHE_HIT,
    openapi_extra={"parameters": [_IDEMPOTENCY_KEY]},
)
async def retry_job(request: Request, job_id: str) -> Response:
    """Submit the request of a job that has ended again, as a new job. This also rebuilds an evicted artifact."""
    if not (job := await find_job(request, job_id)).ended:
        raise HTTPException(409, f"the job is still {job.state}")
    return _accepted(await submitting.retry(context_of(request), job, request.headers.get("idempotency-key")))


@router.get("/{job_id}/events", response_class=EventSourceResponse)
async def follow_job(request: Request, job: Annotated[Job, Depends(find_job)]) -> AsyncIterator[ServerSentEvent]:
    """The job, as it is now and after each change. The stream ends when the job does."""
    with suppress(RedisError):  # too late for a 503: the stream ends early, and the client asks again
        async with aclosing(context_of(request).store.jobs.follow(job)) as changes:
            async for latest in changes:
                yield ServerSentEvent(raw_data=latest.model_dump_json())


@router.get("/{job_id}/stages/{stage}", response_class=PlainTextResponse)
async def get_stage(request: Request, job_id: str, stage: str) -> str:
    """The IR after a stage."""
    job = await find_job(request, job_id)
    if stage not in (ended := [timing.name for timing in job.stages]):
        names = ", ".join(ended) or "none"
        raise HTTPException(404, f"the job has no IR for a stage {stage[:64]!r}; the stages that have ended: {names}")
    if (dump := await context_of(request).store.builds.dump(job.build, stage)) is None:
        raise HTTPException(410, "that IR is no longer stored")
    return dump


@router.get("/{job_id}/artifact", response_class=Response, responses={200: {"content": {ZIP_MEDIA_TYPE: {}}}})
async def get_artifact(request: Request, job_id: str) -> Response:
    """The artifact's zip. Its ETag is its digest, and a single byte range may be asked for."""
    job = await find_job(request, job_id)
    if job.artifact is None:
        raise HTTPException(409, f"the job has no artifact: its state is {job.state}")
    context = context_of(request)

    async def rebuild() -> None:
        logger.error("the stored artifact is damaged, and is built again", extra={"job": job.id})
        with suppress(HTTPException, CompileError):  # whoever retries the job is told why that cannot be
            await submitting.retry(context, job, None)

    try:
        return await blob_response(context.store.blobs, job.artifact, f"{job.id}.zip", request.headers, rebuild)
    except MissingBlob:
        raise HTTPException(
            410, f"the artifact is no longer stored; POST {router.prefix}/{job.id}/retry rebuilds it"
        ) from None
