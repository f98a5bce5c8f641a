"""A zip file in memory or on disk, whose stored entries are read where they lie."""

import io
import os
import struct
import weakref
import zipfile
import zlib
from typing import BinaryIO, NamedTuple

from shardforge.mapping import map_file

DAMAGE = (zipfile.BadZipFile, zlib.error, struct.error, EOFError, OSError, OverflowError, RuntimeError, ValueError)
"""What reading a broken zip may raise."""

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and of the extra fields


class Stamp(NamedTuple):
    """What tells that a file was written to."""

    size: int
    modified: int


class Archive:
    """`content` is the whole zip. A file that is given may be closed afterwards."""

    def __init__(self, source: bytes | BinaryIO) -> None:
        self.content = source if isinstance(source, bytes) else map_file(source)
        self._descriptor = None
        if isinstance(source, bytes) or isinstance(self.content, bytes):
            source = io.BytesIO(self.content)
        else:
            self._descriptor = os.dup(source.fileno())
            weakref.finalize(self, os.close, self._descriptor)
        with zipfile.ZipFile(source) as directory:
            self._entries = {entry.filename: entry for entry in directory.infolist()}

    def entry(self, name: str) -> memoryview:
        """An entry's content, unchecked. Raises KeyError if there is none."""
        entry = self._entries[name]
        start = entry.header_offset + _LOCAL_HEADER.size
        start += sum(_LOCAL_HEADER.unpack_from(self.content, entry.header_offset))
        stored = memoryview(self.content)[start : start + entry.compress_size]
        if entry.compress_type == zipfile.ZIP_STORED:
            return stored
        if entry.compress_type == zipfile.ZIP_DEFLATED:
            return memoryview(zlib.decompress(stored, -zlib.MAX_WBITS))
        raise ValueError(f"{name} is compressed by another method than deflate")

    def has_crc(self, name: str, content: memoryview) -> bool:
        return zlib.crc32(content) == self._entries[name].CRC

    def stamp(self) -> Stamp | None:
        """Of the mapped file, under whatever name it has by now. None if the content is in memory."""
        if self._descriptor is None:
            return None
        status = os.fstat(self._descriptor)
        return Stamp(status.st_size, status.st_mtime_ns)
