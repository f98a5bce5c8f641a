"""Runs compiles in a child process, so that a crash, a hang or a runaway allocation costs one job and no more.

The child also keeps native code off the worker's own interpreter, which must stay free to renew the job's lease.
"""

import asyncio
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from store.tether import start_tethered
from worker import failures, messages
from worker.messages import Outcome, Ready, StageEnded, Task
from worker.settings import WorkerSettings


class ChildDidNotStart(Exception):
    """The compiler cannot be loaded on this machine. The child has logged why."""


@dataclass(frozen=True)
class _Child:
    process: asyncio.subprocess.Process
    tasks: asyncio.StreamWriter
    replies: asyncio.StreamReader
    fingerprint: str


class Sandbox:
    """One warm child at a time. When one goes, the next starts at once, ahead of its job."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._child = asyncio.create_task(self._start_child())

    async def ready(self) -> str:
        """Wait for a live child, and return the fingerprint of its compiler."""
        return (await self._live_child()).fingerprint

    async def compile(self, task: Task, on_stage: Callable[[StageEnded], Awaitable[None]]) -> Outcome:
        child = await self._live_child()
        outcome = None
        try:
            async with asyncio.timeout(self._settings.compile_seconds):
                outcome = await self._converse(child, task, on_stage)
        except TimeoutError:
            outcome = Outcome(None, [failures.out_of_time(self._settings.compile_seconds)], spent=True)
        finally:
            if outcome is None or outcome.spent:
                self._child = asyncio.create_task(self._start_child())
                await _kill(child.process)
        return outcome

    async def aclose(self) -> None:
        self._child.cancel()
        with suppress(asyncio.CancelledError, ChildDidNotStart):
            await _kill((await self._child).process)

    async def _converse(self, child: _Child, task: Task, on_stage: Callable[[StageEnded], Awaitable[None]]) -> Outcome:
        messages.send(child.tasks, task)
        while isinstance(message := await messages.receive_async(child.replies), StageEnded):
            await on_stage(message)
        if isinstance(message, Outcome):
            return message
        status = await child.process.wait()
        return Outcome(None, [failures.child_died(status, self._settings.compile_memory)], spent=True)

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
        return _Child(process, process.stdin, process.stdout, ready.fingerprint)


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
