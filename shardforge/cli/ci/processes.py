"""Calls functions in child processes, so that a crash of the compiler or of an artifact costs one entry only."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any, ParamSpec, TypeVar, cast

P = ParamSpec("P")
T = TypeVar("T")


class Crash(Exception):
    """The child ended without an answer."""


class Processes:
    """Up to `most` children, each started when it is first needed and then kept. Threads may share this."""

    def __init__(self, most: int) -> None:
        self._turns, self._lock = threading.Semaphore(most), threading.Lock()
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()
        self._is_closed = False

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Returns or raises what the function does, or raises Crash."""
        with self._turns:
            with self._lock:
                if self._is_closed:
                    raise Crash("the build was stopped")
                self._busy.add(child := self._idle.pop() if self._idle else _Child())
            try:
                result, error = child.ask((function, args, kwargs))
            finally:
                with self._lock:
                    self._busy.remove(child)
                    if child.is_alive and not self._is_closed:
                        self._idle.append(child)
                    else:
                        child.close()
        if error:
            raise error
        return cast(T, result)

    def close(self) -> None:
        """Calls that are under way raise Crash."""
        with self._lock:
            self._is_closed = True
            for child in self._busy:
                child.kill()
            while self._idle:
                self._idle.pop().close()


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # A group of its own keeps Ctrl-C from it, and lets it be killed along with its linker.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            process_group=0,
        )
        self._tasks, self._answers = cast(IO[bytes], self._process.stdin), cast(IO[bytes], self._process.stdout)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, task: object) -> Any:
        try:
            _send(self._tasks, task)
            return pickle.load(self._answers)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            status = self._process.wait()
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        hint = ["it may have run out of memory, which fewer --jobs would help"] * (status == -signal.SIGKILL)
        raise Crash("; ".join([f"the process died ({how})", *last_words, *hint]))

    def kill(self) -> None:
        if self.is_alive:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self.kill()
        for file in (self._tasks, self._answers, self._log):
            with suppress(BrokenPipeError):
                file.close()


def serve() -> None:
    """The child's side. A stray print, from Python or from native code, goes to the log."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, args, kwargs = pickle.load(sys.stdin.buffer)
        try:
            _send(answers, (function(*args, **kwargs), None))
        except Exception as error:
            _send(answers, (None, error))


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()
