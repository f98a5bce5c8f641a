"""Large files as memory, whose pages the kernel reads on demand and can take back."""

import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from api_schemas.sources import BytesLike

_PIECE_BYTES = 1 << 20
_RELEASE_SECONDS = 0.004


class _MappedFile(mmap.mmap):
    """A mapping of ours, and so one whose pages can be dropped without loss."""


def map_file(file: BinaryIO) -> bytes | memoryview:
    """The content, read-only. A short file is read instead, as is a pipe or anything else that cannot be mapped."""
    if os.fstat(file.fileno()).st_size < _PIECE_BYTES:
        return file.read()
    try:
        return memoryview(_MappedFile(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError:
        return file.read()


def release(content: BytesLike, start: int = 0, length: int | None = None) -> None:
    """If `map_file` mapped the content, take its pages out of this process's memory until they are read again."""
    if isinstance(content, memoryview) and isinstance(content.obj, _MappedFile):
        content.obj.madvise(mmap.MADV_DONTNEED, start, length or len(content))


@contextmanager
def passing_through(content: BytesLike) -> Iterator[None]:
    """While other code reads the content once, keep releasing it, so that little of it is resident at a time."""
    if not (isinstance(content, memoryview) and isinstance(content.obj, _MappedFile)):
        yield
        return
    done = threading.Event()

    def keep_releasing() -> None:
        while not done.wait(_RELEASE_SECONDS):
            release(content)

    (releaser := threading.Thread(target=keep_releasing)).start()
    try:
        yield
    finally:
        done.set()
        releaser.join()
        release(content)


def pieces(content: BytesLike) -> Iterator[memoryview]:
    """The content from start to end, of which little is resident at a time if it is mapped."""
    view = memoryview(content)
    for start in range(0, len(view), _PIECE_BYTES):
        yield view[start : start + _PIECE_BYTES]
        # The kernel maps whole folios, which may reach back into what was released before.
        behind = min(start, 2 * _PIECE_BYTES)
        release(content, start - behind, behind + _PIECE_BYTES)
