"""/v1/jobs: submitting a module, following its job, and fetching what came of it."""

from collections.abc import AsyncIterator
from contextlib import aclosing, suppress
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import StringConstraints
from redis import RedisError

from api_schemas.diagnostics import CompileError, Diagnostic
from api_schemas.jobs import BuildSpec, Job, JobPage, JobRequest, JobState
from api_schemas.options import CompileOptions
from api_schemas.targets import CUDA_TARGETS, resolve_target
from service.bodies import Enclosed, contents, job_request
from service.context import Context, context_of
from service.downloads import ZIP_MEDIA_TYPE, zip_response
from store.errors import MissingBlob, NotOffered

_LONGEST_WAIT_SECONDS = 300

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


async def find_job(request: Request, job_id: str) -> Job:
    if (job := await context_of(request).store.jobs.get(job_id)) is None:
        raise HTTPException(404, f"there is no job {job_id!r}")
    return job


@router.post(
    "",
    status_code=202,
    responses={200: {"model": Job, "description": "A cache hit: the job has succeeded already"}},
    openapi_extra={"requestBody": _JOB_BODY},
)
async def submit_job(request: Request, response: Response) -> Job:
    """Compile a module. One that does not compile is accepted too, and becomes a failed job with diagnostics."""
    context = context_of(request)
    async with job_request(request, context.settings) as (asked, enclosed):
        job = await _submit(context, asked, enclosed)
    response.status_code = 200 if job.cached else 202
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return job


async def _submit(context: Context, asked: JobRequest, enclosed: Enclosed) -> Job:
    store, default_target = context.store, context.settings.default_target
    offer_seconds = context.settings.offer_seconds
    assert asked.module.blob
    spec = BuildSpec(
        module=asked.module.blob,
        files=asked.module.files,
        mesh=asked.mesh,
        target=default_target if asked.target in (None, "cpu") else resolve_target(asked.target or ""),
        options=asked.options or CompileOptions(),
    )
    # A blob is stored only if it turns out to be needed, so that a cache hit is one call to Redis.
    unstored = dict(enclosed)
    while True:
        try:
            return await store.submit(spec, context.compiler, asked.name, asked.labels, offer_seconds)
        except NotOffered:
            raise _not_offered(spec.target, offer_seconds) from None
        except MissingBlob as missing:
            if (digest := missing.args[0]) not in unstored:
                raise HTTPException(422, f"there is no such blob; first PUT it to /v1/blobs/{digest}") from None
        await store.blobs.put_stream(contents(unstored.pop(digest)))


def _not_offered(target: str, seconds: float) -> CompileError:
    hint = "start a worker" + " that has the cuda extra: pip install 'shardforge[cuda]'" * (target in CUDA_TARGETS)
    return CompileError([Diagnostic(message=f"no worker has offered {target} in the last {seconds:g} s", hint=hint)])


@router.get("")
async def list_jobs(
    request: Request,
    state: JobState | None = None,
    name: str | None = None,
    label: Annotated[
        tuple[Annotated[str, StringConstraints(pattern="=")], ...], Query(description="KEY=VALUE; all must match.")
    ] = (),
    limit: Annotated[int, Query(ge=1, le=500)] = 50,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
) -> JobPage:
    """Jobs, newest first. A filtered page may be short or empty: the list goes on until `next_cursor` is null."""
    labels = [pair.split("=", 1) for pair in label]

    def wanted(job: Job) -> bool:
        has_labels = all(job.labels.get(key) == value for key, value in labels)
        return has_labels and state in (None, job.state) and name in (None, job.name)

    return await context_of(request).store.jobs.page(wanted, limit, int(cursor) if cursor else None)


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
    if (dump := await context_of(request).store.builds.dump(job.build, stage)) is None:
        ended = ", ".join(timing.name for timing in job.stages) or "none"
        raise HTTPException(404, f"the job has no IR for a stage {stage!r}; the stages that have ended: {ended}")
    return dump


@router.get("/{job_id}/artifact", response_class=Response, responses={200: {"content": {ZIP_MEDIA_TYPE: {}}}})
async def get_artifact(request: Request, job_id: str) -> Response:
    """The artifact's zip. Its ETag is its digest, and a single byte range may be asked for."""
    job = await find_job(request, job_id)
    if job.artifact is None:
        raise HTTPException(409, f"the job has no artifact: its state is {job.state}")
    try:
        return await zip_response(context_of(request).store.blobs, job.artifact, f"{job.id}.zip", request.headers)
    except MissingBlob:
        raise HTTPException(410, "the artifact is no longer stored; submit the job again to rebuild it") from None
