"""Reading request bodies: under a size limit, and as JSON or a form."""

import codecs
from typing import Any

from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import ByteSize, ValidationError
from pydantic_core import from_json
from starlette.types import Message

from api_schemas.jobs import JobRequest, digest_of

_JSON_FIELDS = ("mesh", "options", "labels")


def limited(request: Request, most_bytes: int, remedy: str) -> Request:
    """The same request, whose body is refused with a 413 as soon as it is known to pass `most_bytes`."""
    too_large = HTTPException(413, f"the body is over the limit of {ByteSize(most_bytes).human_readable()}; {remedy}")
    if int(request.headers.get("content-length", 0)) > most_bytes:
        raise too_large
    received = 0

    async def receive() -> Message:
        nonlocal received
        message = await request.receive()
        received += len(message.get("body", b""))
        if received > most_bytes:
            raise too_large
        return message

    return Request(request.scope, receive)


async def read_job_request(request: Request, most_bytes: int) -> tuple[JobRequest, bytes | None]:
    """The request, and the module's bytes if they came with it."""
    request = limited(request, most_bytes, "upload the module as a blob, or raise SHARDFORGE_MAX_REQUEST_SIZE")
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    try:
        if media_type == "application/json":
            job = JobRequest.model_validate_json(await request.body())
            return job, None if job.module.text is None else job.module.text.encode()
        if media_type == "multipart/form-data":
            return await _read_form(request, most_bytes)
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)) from None
    raise HTTPException(415, f"send application/json or multipart/form-data, not {media_type or 'an untyped body'}")


async def _read_form(request: Request, most_bytes: int) -> tuple[JobRequest, bytes | None]:
    """Any field may come as a file. The module stays bytes, for the compiler to decode; its file name names the job."""
    fields: dict[str, Any] = {}
    source = file_name = None
    async with request.form(max_files=16, max_fields=16, max_part_size=most_bytes) as form:
        for name, part in form.multi_items():
            if name in fields:
                raise HTTPException(422, f"the form has two fields named {name!r}")
            data = part.encode() if isinstance(part, str) else await part.read()
            if name == "module":
                source, file_name = data, None if isinstance(part, str) else part.filename
                fields[name] = {"blob": digest_of(data)}
            elif data:
                fields[name] = _form_value(name, data)
            elif not isinstance(part, str) and part.filename:  # a field that a browser left empty names no file
                raise HTTPException(422, f"the file {part.filename!r}, sent as the form's field {name!r}, is empty")
    return JobRequest.model_validate({"name": file_name and file_name[:256]} | fields), source


def _form_value(name: str, data: bytes) -> Any:
    try:
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        is_json = name in _JSON_FIELDS and (name != "mesh" or "{" in text)
        return from_json(text) if is_json else text
    except ValueError as error:
        raise HTTPException(422, f"the form's field {name!r} cannot be read: {error}") from None
