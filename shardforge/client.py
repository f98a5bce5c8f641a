"""The client of a Shardforge service."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from api_schemas.diagnostics import CompileError, Diagnostic
from api_schemas.jobs import Job, JobRequest, ModuleSource, digest_of
from api_schemas.problems import Problem
from api_schemas.sources import BytesLike, Source, is_onnx
from shardforge.artifact import Artifact
from shardforge.compilation import MeshLike, OptionsLike, SourceLike, resolve_request
from shardforge.mapping import pieces

_LARGEST_INLINE_MODULE = 1 << 20
_HOLD_SECONDS = 30
_SHORTEST_ROUND_SECONDS = 0.1
_LOOPBACK = ("127.0.0.1", "::1", "localhost")

OnTransfer = Callable[[int, int], None]
"""Takes the bytes that have been moved so far, and their total."""

_Model = TypeVar("_Model", bound=BaseModel)


class ServiceError(Exception):
    """The service refused a request, or its reply made no sense. `status` is the HTTP status, if that tells why."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ServiceUnreachable(ServiceError, ConnectionError):
    """No reply came, or one that says to come back later."""


class Client:
    """A connection to a service. Threads may share one. `timeout` bounds each silence of the server, in seconds."""

    def __init__(self, url: str = "http://127.0.0.1:8000", token: str | None = None, *, timeout: float = 30) -> None:
        try:
            base = httpx.URL(url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host:
            raise ValueError(f"{url!r} is no server address; write one like http://127.0.0.1:8000")
        if token and not all("!" <= character <= "~" for character in token):
            raise ValueError("a token is printable ASCII, without spaces or line ends")
        self.url = str(base.copy_with(userinfo=b"")).rstrip("/")
        self._timeout = timeout
        self._http = httpx.Client(
            base_url=base,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            timeout=timeout,
            trust_env=base.host not in _LOOPBACK,  # a proxy's loopback is not ours
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def compile(
        self,
        source: SourceLike,
        mesh: MeshLike = None,
        target: str = "cpu",
        options: OptionsLike = None,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> Artifact:
        """`shardforge.compile`, on the service: submit, wait and download."""
        return self.download(self.wait(self.submit(source, mesh, target, options, name=name, labels=labels)))

    def submit(
        self,
        source: SourceLike,
        mesh: MeshLike = None,
        target: str = "cpu",
        options: OptionsLike = None,
        *,
        name: str | None = None,
        labels: Mapping[str, str] | None = None,
        on_transfer: OnTransfer | None = None,
    ) -> Job:
        """Start a job. Plain `cpu` is the best level of this machine, not of the server."""
        request = resolve_request(source, mesh, target, options)
        if name is None and isinstance(source, os.PathLike):
            name = Path(source).name
        body = JobRequest(
            module=self._send_module(request.source, on_transfer),
            mesh=request.mesh,
            target=request.target,
            options=request.options,
            name=name and name.encode(errors="replace").decode(),
            labels=dict(labels or {}),
        )
        reply = self._request(
            "POST", "/v1/jobs", content=body.model_dump_json(), headers={"Content-Type": "application/json"}
        )
        return self._parse(Job, reply.content)

    def job(self, job: Job | str, wait: float = 0) -> Job:
        """The job as it is now, or when it ends if that is within `wait` seconds."""
        reply = self._request("GET", _path(job), params={"wait": wait}, timeout=self._timeout + wait)
        return self._parse(Job, reply.content)

    def wait(self, job: Job | str, timeout: float | None = None) -> Job:
        """The job once it has ended, however it did. Raises TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        while not (isinstance(job, Job) and job.ended):
            asked_at = time.monotonic()
            job = self.job(job, wait=max(0, min(_HOLD_SECONDS, deadline - asked_at)))
            if not job.ended:
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"job {job.id} is still {job.state} after {timeout:g} s")
                time.sleep(max(0, asked_at + _SHORTEST_ROUND_SECONDS - time.monotonic()))
        return job

    def follow(self, job: Job | str, on_change: Callable[[Job], None]) -> Job:
        """Like `wait`, and calls `on_change` with the job each time that it gets further."""
        if not (isinstance(job, Job) and job.ended):
            # The server sends a comment every 15 s, so a longer silence is a dead connection.
            with (
                self._reaching(),
                self._http.stream("GET", f"{_path(job)}/events", timeout=self._timeout + 15) as reply,
            ):
                self._check(reply)
                for event in _event_data(reply):
                    on_change(job := self._parse(Job, event))
        return self.wait(job)

    def download(self, job: Job | str, on_transfer: OnTransfer | None = None) -> Artifact:
        """The artifact, checked against its digest. Raises CompileError if the job failed.

        A large one is not held in memory: it is mapped from a temporary file, which goes when the artifact does.
        """
        if not (isinstance(job, Job) and job.ended):
            job = self.job(job)
        if job.state == "failed":
            raise CompileError(job.diagnostics)
        with tempfile.TemporaryFile() as file:
            with self._reaching(), self._http.stream("GET", f"{_path(job)}/artifact") as reply:
                self._check(reply)
                expected = job.artifact or self.job(job).artifact
                digest = digest_of(_saving(reply.iter_bytes(), file, expected.size if expected else 0, on_transfer))
            if expected is None or digest != expected.digest:
                raise ServiceError(f"the artifact of job {job.id} came damaged: it does not have its digest")
            file.seek(0)
            return Artifact(file)

    def stage(self, job: Job | str, stage: str) -> str:
        """The IR after one of the job's `stages`."""
        return self._request("GET", f"{_path(job)}/stages/{quote(stage, safe='')}").text

    def _send_module(self, source: Source, on_transfer: OnTransfer | None) -> ModuleSource:
        """Short text goes inside the request; all else goes as blobs."""
        if len(source.content) <= _LARGEST_INLINE_MODULE and not is_onnx(source.content):
            with suppress(UnicodeDecodeError):
                return ModuleSource(text=str(source.content, "utf-8"))
        contents = [source.content, *source.files.values()]
        module, *files = digests = [digest_of(pieces(content)) for content in contents]
        self._upload(dict(zip(digests, contents, strict=True)), on_transfer)
        return ModuleSource(blob=module, files=dict(zip(source.files, files, strict=True)))

    def _upload(self, blobs: Mapping[str, BytesLike], on_transfer: OnTransfer | None) -> None:
        """Send those that the server does not have."""
        with self._reaching():
            needed = [digest for digest in blobs if not self._http.head(f"/v1/blobs/{digest}").is_success]
        sent, total = 0, sum(len(blobs[digest]) for digest in needed)

        def body(content: BytesLike) -> Iterator[bytes]:
            nonlocal sent
            for piece in pieces(content):
                yield bytes(piece)
                sent += len(piece)
                if on_transfer:
                    on_transfer(sent, total)

        for digest in needed:
            headers = {"Content-Length": str(len(blobs[digest]))}
            self._request("PUT", f"/v1/blobs/{digest}", content=body(blobs[digest]), headers=headers)

    def _request(self, method: str, path: str, **options: Any) -> httpx.Response:
        with self._reaching():
            reply = self._http.request(method, path, **options)
        self._check(reply)
        return reply

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise ServiceUnreachable(f"cannot reach {self.url}: {str(error) or type(error).__name__}") from error

    def _check(self, reply: httpx.Response) -> None:
        if reply.is_success:
            return
        diagnostics: list[Diagnostic] = []
        try:
            problem = Problem.model_validate_json(reply.read())
            detail, diagnostics = problem.detail, problem.diagnostics
        except ValidationError:
            detail = "is that a Shardforge server?"
        if diagnostics and reply.request.url.path.endswith("/v1/jobs"):
            raise CompileError(diagnostics)
        kind = ServiceUnreachable if reply.status_code in (502, 503, 504) else ServiceError
        raise kind(f"{self.url} answered {reply.status_code} {reply.reason_phrase}: {detail}", reply.status_code)

    def _parse(self, model: type[_Model], data: bytes) -> _Model:
        try:
            return model.model_validate_json(data)
        except ValidationError as error:
            raise ServiceError(f"{self.url} sent no {model.__name__}: is that a Shardforge server?") from error


def _path(job: Job | str) -> str:
    return f"/v1/jobs/{quote(job if isinstance(job, str) else job.id, safe='')}"


def _saving(content: Iterator[bytes], file: IO[bytes], total: int, on_transfer: OnTransfer | None) -> Iterator[bytes]:
    """The same pieces, each once it is in the file."""
    for piece in content:
        file.write(piece)
        if on_transfer:
            on_transfer(file.tell(), total)
        yield piece
    file.flush()


def _event_data(reply: httpx.Response) -> Iterator[bytes]:
    """The data of server-sent events, one line each. Not `iter_lines`, which also breaks at a U+2028 inside JSON."""
    pending = b""
    for piece in reply.iter_bytes():
        *lines, pending = (pending + piece).split(b"\n")
        yield from (line.removeprefix(b"data:") for line in lines if line.startswith(b"data:"))
