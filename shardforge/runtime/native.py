"""`model.so`, and the contexts in which its functions run."""

from __future__ import annotations

import ctypes
import hashlib
import struct
import tempfile
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from shardforge.artifact import Artifact, ArtifactError
from shardforge.runtime.transport import Transport

Timings: TypeAlias = "ctypes.Array[ctypes.c_double]"
"""The seconds of each launch."""

# A library is never unloaded, so loading an artifact again finds the one that is there.
_LOADED: dict[str, ctypes.CDLL] = {}
_RESOURCE_ERRORS = ("out of memory", "out of threads")


class Library:
    """Any number of threads may call at once: each takes a context that is idle, or makes one."""

    def __init__(self, artifact: Artifact, threads: int, transport: Transport) -> None:
        self.compiler = artifact.info.compiler
        self.name = name_of(artifact)
        self.transport = transport
        self._artifact = artifact
        self._threads = threads
        self.native = _open(artifact)
        self._idle: list[ctypes.c_void_p] = []
        weakref.finalize(self, _destroy, self.native, self._idle)

    def call(
        self, entry: str, sizes: ctypes.Array[ctypes.c_int64], pointers: Sequence[int], timings: Timings | None = None
    ) -> str | None:
        """Gives the message if the function refuses its arguments."""
        self._artifact.require_unchanged()
        library = self.native
        try:
            handle = self._idle.pop()
        except IndexError:
            context = library.shardforge_create(self._threads)
            if not context:
                raise MemoryError from None
            self.transport.connect(library, context)
            handle = ctypes.c_void_p(context)
        try:
            if timings is not None:
                library.shardforge_profile(handle, timings)
            if not getattr(library, entry)(handle, sizes, struct.pack("P" * len(pointers), *pointers)):
                return None
            message: str = library.shardforge_error(handle).decode()
        finally:
            if timings is not None:
                library.shardforge_profile(handle, None)
            self._idle.append(handle)
        if message in _RESOURCE_ERRORS:
            raise MemoryError(message)
        return message


def name_of(artifact: Artifact) -> str:
    """Tells artifacts apart, whatever their files are called."""
    checksums = " ".join(artifact.info.files.values())
    return f"artifact {hashlib.sha256(checksums.encode()).hexdigest()[:12]}"


def _open(artifact: Artifact) -> ctypes.CDLL:
    content, checksum = artifact.view("model.so"), artifact.info.files["model.so"]
    if checksum not in _LOADED:
        with tempfile.TemporaryDirectory(prefix="shardforge-") as folder:
            (path := Path(folder, f"{checksum[-16:]}.so")).write_bytes(content)
            try:
                library = ctypes.CDLL(str(path))
            except OSError as error:
                raise ArtifactError(
                    f"cannot load model.so: {error}. It needs glibc, and a TMPDIR that allows running code"
                ) from None
        library.shardforge_create.restype = ctypes.c_void_p
        library.shardforge_error.restype = ctypes.c_char_p
        _LOADED[checksum] = library
    return _LOADED[checksum]


def _destroy(library: ctypes.CDLL, contexts: list[ctypes.c_void_p]) -> None:
    while contexts:
        library.shardforge_destroy(contexts.pop())
