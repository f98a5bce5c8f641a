"""Runs compiles in a child process, so that a crash, a hang or a runaway allocation costs one job and no more.

The child also keeps native code off the worker's own interpreter, which must stay free to renew the job's lease.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass

from api_schemas.diagnostics import Diagnostic
from api_schemas.jobs import BlobInfo, BuildSpec
from api_schemas.targets import CPU_TARGETS
from store.blobs import Blobs
from store.errors import DamagedBlob, MissingBlob
from store.tether import start_tethered
from worker import failures, messages
from worker.messages import Outcome, Ready, StageEnded, Task
from worker.settings import WorkerSettings

OnStage = Callable[[StageEnded], Awaitable[None]]


class ChildDidNotStart(Exception):
    """The compiler cannot be loaded on this machine. The child has logged why."""


@dataclass(frozen=True)
class Result:
    artifact: BlobInfo | None
    diagnostics: list[Diagnostic]


@dataclass(frozen=True)
class _Child:
    process: asyncio.subprocess.Process
    tasks: asyncio.StreamWriter
    replies: asyncio.StreamReader
    fingerprints: Mapping[str, str]


class Sandbox:
    """One warm child at a time. When one goes, the next starts at once, ahead of its job."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._child = asyncio.create_task(self._start_child())

    async def ready(self, target: str = CPU_TARGETS[0]) -> str:
        """Wait for a live child, and return the fingerprint of its compiler for a target."""
        return (await self._live_child()).fingerprints.get(target, "")

    async def compile(self, spec: BuildSpec, blobs: Blobs, on_stage: OnStage) -> Result:
        """Takes the module and its files from `blobs`, and puts the artifact there."""
        child = await self._live_child()
        is_spent = True
        try:
            async with asyncio.timeout(self._settings.compile_seconds):
                result, is_spent = await self._converse(child, spec, blobs, on_stage)
        except TimeoutError:
            result = Result(None, [failures.out_of_time(self._settings.compile_seconds)])
        finally:
            if is_spent:
                self._child = asyncio.create_task(self._start_child())
                await _kill(child.process)
        return result

    async def aclose(self) -> None:
        self._child.cancel()
        with suppress(asyncio.CancelledError, ChildDidNotStart):
            await _kill((await self._child).process)

    async def _converse(self, child: _Child, spec: BuildSpec, blobs: Blobs, on_stage: OnStage) -> tuple[Result, bool]:
        """The result, and whether the child should be replaced."""
        with suppress(BrokenPipeError, ConnectionResetError, asyncio.IncompleteReadError):
            if not await _send_task(child.tasks, spec, blobs):
                return Result(None, [failures.module_lost()]), True
            while isinstance(message := await messages.receive_async(child.replies), StageEnded):
                await on_stage(message)
            if isinstance(message, Outcome):
                size = message.artifact_size
                artifact = await blobs.put_stream(messages.receive_pieces(child.replies, size)) if size else None
                return Result(artifact, message.diagnostics), message.spent
        status = await child.process.wait()
        return Result(None, [failures.child_died(status, self._settings.compile_memory)]), True

    async def _live_child(self) -> _Child:
        with suppress(ChildDidNotStart):
            child = await asyncio.shield(self._child)
            if _is_running(child.process):
                return child
        self._child = asyncio.create_task(self._start_child())
        return await asyncio.shield(self._child)

    async def _start_child(self) -> _Child:
        limits = [str(int(self._settings.compile_memory)), str(int(self._settings.max_dump_size))]
        # The child has no use for the password of Redis, and BLAS threads would only take up its address space.
        environment = {name: value for name, value in os.environ.items() if name != "SHARDFORGE_REDIS_URL"}
        process = await start_tethered(
            [sys.executable, "-P", "-m", "worker.child", *limits],
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env=environment | {"OPENBLAS_NUM_THREADS": "1"},
        )
        assert process.stdin and process.stdout
        try:
            if not isinstance(ready := await messages.receive_async(process.stdout), Ready):
                raise ChildDidNotStart(f"the compiler's process ended with status {await process.wait()} as it started")
        except BaseException:
            await _kill(process)
            raise
        return _Child(process, process.stdin, process.stdout, ready.fingerprints)


async def _send_task(tasks: asyncio.StreamWriter, spec: BuildSpec, blobs: Blobs) -> bool:
    """Whether all its blobs were whole. One that is not is deleted, so that the next client uploads it again."""
    sizes = {digest: await blobs.size(digest) or 0 for digest in spec.blobs}
    messages.send(tasks, Task(spec, sizes))
    for digest, size in sizes.items():
        try:
            async for chunk in blobs.read(digest, size):
                tasks.write(chunk)
                await tasks.drain()
        except (MissingBlob, DamagedBlob):
            await blobs.delete(digest)
            return False
    return True


def _is_running(process: asyncio.subprocess.Process) -> bool:
    """Asks the kernel, as `returncode` learns of an end only some time after it."""
    try:
        return process.returncode is None and not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False


async def _kill(process: asyncio.subprocess.Process) -> None:
    """End a child, and with it the linker that it may be running."""
    if process.returncode is None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    await process.communicate()
