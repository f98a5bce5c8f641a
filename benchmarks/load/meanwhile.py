"""Doing something again and again while a trial runs."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def meanwhile(step: Callable[[], None], seconds: float) -> Iterator[None]:
    """Takes the step in a thread, after each pause. If it raises, so does the end of the context."""
    done = threading.Event()

    def repeat() -> None:
        while not done.wait(seconds):
            step()

    with ThreadPoolExecutor(1) as thread:
        repeating = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
        repeating.result()
