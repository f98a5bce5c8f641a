"""Where the ranks of a call run, and how they reach each other."""

import contextlib
import ctypes
from collections.abc import Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


class Transport:
    """The default: every rank is a thread of this process. Another transport spreads them over processes."""

    def local_ranks(self, function: str, count: int) -> Sequence[int]:
        """Which of a function's `count` ranks run in this process."""
        return range(count)

    def connect(self, library: ctypes.CDLL, context: int) -> None:
        """Prepare a new `shardforge_context` for this transport."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Goes around each call and `bind`. If the block raises in one process, it must raise in all."""
        return contextlib.nullcontext()

    def agree(self, entry: str, sizes: Mapping[str, int]) -> None:
        """Called before native code runs. Raises unless every process is about to run that entry with those sizes."""

    def collect(self, local: Sequence[T]) -> Sequence[T]:
        """An item from every rank, given those from the local ones."""
        return local
