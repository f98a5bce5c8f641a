"""Admitting a job: what is refused, and what is stored for it."""

import io
import logging
from collections.abc import AsyncIterable

from fastapi import HTTPException
from pydantic import ByteSize

from api_schemas.diagnostics import CompileError, Diagnostic
from api_schemas.jobs import BlobInfo, BuildSpec, Job, JobRequest
from api_schemas.options import CompileOptions
from api_schemas.targets import CUDA_TARGETS, resolve_target
from service.bodies import Enclosed, check_spec_size
from service.context import Context
from store.blobs import file_pieces
from store.errors import DamagedBlob, MissingBlob, NotOffered, OverBudget, QueueFull, StoreFull
from store.jobs import Admission, Submission

logger = logging.getLogger(__name__)

_COME_BACK = {"Retry-After": "2"}


async def submit(context: Context, asked: JobRequest, enclosed: Enclosed, idempotency_key: str | None) -> Job:
    assert asked.module.blob
    spec = BuildSpec(
        module=asked.module.blob,
        files=asked.module.files,
        mesh=asked.mesh,
        target=context.settings.default_target if asked.target in (None, "cpu") else resolve_target(asked.target or ""),
        options=asked.options or CompileOptions(),
    )
    check_spec_size(len(spec.model_dump_json().encode()), context.settings)
    submission = Submission(spec, context.compiler, asked.name, asked.labels, idempotency_key=idempotency_key)
    # What came with the request is stored only for a new build, so that a cache hit is one call to Redis. But then it
    # is stored even if it seems to be there, which mends a damaged copy.
    unstored = dict(enclosed)
    sizes = {digest: file.seek(0, io.SEEK_END) for digest, file in enclosed.items()}
    while True:
        try:
            return await _admit(context, submission, unstored)
        except MissingBlob as missing:
            digest = missing.args[0]
        if sum(sizes.values()) > context.settings.cache_size:
            raise _over_budget(context.settings.cache_size)
        if digest in unstored:
            await store_blob(context, file_pieces(unstored.pop(digest)), digest, sizes[digest])
        elif digest in enclosed:
            raise _no_room(context)
        else:
            raise HTTPException(422, f"there is no such blob; first PUT it to /v1/blobs/{digest}")


async def retry(context: Context, job: Job, idempotency_key: str | None) -> Job:
    """A new job for the same request."""
    spec = BuildSpec(module=job.module, files=job.files, mesh=job.mesh, target=job.target, options=job.options)
    try:
        return await _admit(context, Submission(spec, context.compiler, job.name, job.labels, job.id, idempotency_key))
    except MissingBlob:
        raise HTTPException(410, "the job's module is no longer stored; submit it again") from None


async def store_blob(context: Context, pieces: AsyncIterable[bytes], digest: str, size: int = 0) -> BlobInfo:
    try:
        return await context.store.blobs.put_stream(pieces, digest, size=size)
    except DamagedBlob as error:
        raise HTTPException(422, str(error)) from None
    except OverBudget as error:
        raise _over_budget(error.args[0]) from None
    except StoreFull:
        raise _no_room(context) from None


async def _admit(context: Context, submission: Submission, unstored: Enclosed | tuple[()] = ()) -> Job:
    settings, target = context.settings, submission.spec.target
    try:
        job = await context.store.submit(
            submission, Admission(settings.offer_seconds, settings.max_queue_depth), unstored
        )
    except NotOffered:
        message = f"no worker has offered {target} in the last {settings.offer_seconds:g} s"
        hint = "start a worker" + " that has the cuda extra: pip install 'shardforge[cuda]'" * (target in CUDA_TARGETS)
        raise CompileError([Diagnostic(message=message, hint=hint)]) from None
    except QueueFull:
        detail = f"the queue is at its limit of {settings.max_queue_depth} builds; SHARDFORGE_MAX_QUEUE_DEPTH sets it"
        raise HTTPException(429, detail, _COME_BACK) from None
    logger.log(logging.DEBUG if job.cached else logging.INFO, "accepted", extra={"job": job.id, "build": job.build})
    return job


def _over_budget(budget: int) -> HTTPException:
    whole = ByteSize(budget).human_readable()
    return HTTPException(413, f"that is more than the whole cache of {whole}; SHARDFORGE_CACHE_SIZE sets it")


def _no_room(context: Context) -> HTTPException:
    budget = context.settings.cache_size.human_readable()
    detail = f"the cache of {budget} is filled by what is in use just now; SHARDFORGE_CACHE_SIZE sets its size"
    return HTTPException(429, detail, _COME_BACK)
