import asyncio
import os
import signal
from contextlib import aclosing

import pytest

from api_schemas.jobs import BuildSpec, digest_of
from api_schemas.targets import resolve_target
from compiler.fingerprint import fingerprint
from tests.service import modules
from tests.service.processes import children, is_alive
from worker import child
from worker.messages import Task
from worker.sandbox import Sandbox
from worker.settings import WorkerSettings

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def task(text):
    spec = BuildSpec(module=digest_of(text.encode()), mesh=None, target=resolve_target("cpu"), options={})
    return Task(text.encode(), spec)


async def ignore(stage):
    pass


async def warm_sandbox(**settings):
    """A sandbox, and the process id of its child."""
    sandbox = Sandbox(WorkerSettings(**settings))
    assert await sandbox.ready() == fingerprint()
    [pid] = [pid for pid, command in children(os.getpid()).items() if "worker.child" in command]
    return aclosing(sandbox), pid


async def test_one_warm_child_serves_good_and_wrong_modules_and_cuts_long_dumps():
    dumps = []

    async def keep(stage):
        dumps.append(stage.dump)

    opened, pid = await warm_sandbox(max_dump_size=20)
    async with opened as sandbox:
        assert (await sandbox.compile(task(modules.broken()), ignore)).diagnostics[0].line == modules.BROKEN_LINE
        assert (await sandbox.compile(task(modules.fresh()), keep)).artifact
        assert is_alive(pid)
    assert not is_alive(pid)
    assert "[cut at 20 of" in dumps[0]
    assert max(map(len, dumps)) < 100


async def test_a_crash_fails_one_compile_and_the_next_gets_a_new_child():
    opened, pid = await warm_sandbox()

    async def crash(stage):
        if is_alive(pid):
            os.kill(pid, signal.SIGABRT)

    async with opened as sandbox:
        [diagnostic] = (await sandbox.compile(task(modules.slow()), crash)).diagnostics
        assert "internal compiler error" in diagnostic.message
        assert "Aborted" in diagnostic.message
        assert (await sandbox.compile(task(modules.fresh()), ignore)).artifact


async def test_a_child_that_died_while_idle_costs_no_job():
    opened, pid = await warm_sandbox()
    async with opened as sandbox:
        os.kill(pid, signal.SIGKILL)
        while is_alive(pid):
            await asyncio.sleep(0.01)
        assert (await sandbox.compile(task(modules.fresh()), ignore)).artifact


async def test_a_compile_is_stopped_at_the_time_limit():
    opened, pid = await warm_sandbox(compile_seconds=0.2)
    async with opened as sandbox:
        outcome = await sandbox.compile(task(modules.endless()), ignore)
        assert "time limit of 0.2 s" in outcome.diagnostics[0].message
        assert not is_alive(pid)


async def test_a_compile_is_stopped_at_the_memory_limit():
    opened, _ = await warm_sandbox(compile_memory="8MiB")
    async with opened as sandbox:
        outcome = await sandbox.compile(task(modules.fresh() + "#" * (32 << 20)), ignore)
        assert "out of memory at the limit of 8.0MiB" in outcome.diagnostics[0].message


def test_a_bug_in_the_compiler_is_told_as_ours_and_its_traceback_is_only_logged(monkeypatch, capsys):
    monkeypatch.setattr(child, "compile_module", lambda *args, **kwargs: 1 / 0)
    outcome = child._compile(task(modules.fresh()), print, 1 << 30)
    [diagnostic] = outcome.diagnostics
    assert diagnostic.message == "internal compiler error: ZeroDivisionError: division by zero"
    assert "bug in Shardforge" in diagnostic.hint
    assert outcome.spent
    assert "Traceback" in capsys.readouterr().err
