"""Modules and artifacts, stored by digest.

A blob is one hash of chunks: no command moves more than a chunk, so a large blob never stalls Redis, and one key
appears or goes as a whole, so no reader sees a part of one.
"""

import hashlib
import uuid
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator

from redis.asyncio import Redis

from api_schemas.jobs import BlobInfo
from store import keys
from store.errors import DamagedBlob, MissingBlob
from store.scripts import script

CHUNK_BYTES = 1 << 20  # part of the stored format
_ABANDONED_UPLOAD_SECONDS = 3600

_COMMIT = """
local upload, blob, size, chunks = KEYS[1], KEYS[2], ARGV[1], tonumber(ARGV[2])
if redis.call('HLEN', upload) ~= chunks then return 0 end
redis.call('HSET', upload, 'size', size)
redis.call('RENAME', upload, blob)
redis.call('PERSIST', blob)
return 1
"""


class Blobs:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._commit = script(redis, _COMMIT)

    async def put(self, data: bytes) -> BlobInfo:
        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(data), CHUNK_BYTES):
                yield data[start : start + CHUNK_BYTES]

        return await self.put_stream(pieces())

    async def put_stream(self, pieces: AsyncIterable[bytes], expected: str | None = None) -> BlobInfo:
        """Store the pieces as one blob, or store nothing. Raises DamagedBlob if the digest is not `expected`."""
        upload = keys.upload(uuid.uuid4().hex)
        hasher, size, count = hashlib.sha256(), 0, 0
        try:
            async for chunk in _chunks(pieces):
                async with self._redis.pipeline() as writes:
                    writes.hset(upload, str(count), chunk)
                    writes.expire(upload, _ABANDONED_UPLOAD_SECONDS)
                    await writes.execute()
                hasher.update(chunk)
                size, count = size + len(chunk), count + 1
            digest = "sha256:" + hasher.hexdigest()
            if expected not in (None, digest):
                raise DamagedBlob(f"the digest of the {size} bytes sent is {digest}, not {expected}")
            if not await self._commit([upload, keys.blob(digest)], [size, count]):
                raise DamagedBlob("the first part of the upload expired before the last came")
        except Exception:
            await self._redis.unlink(upload)
            raise
        return BlobInfo(digest=digest, size=size)

    async def size(self, digest: str) -> int | None:
        size = await self._redis.hget(keys.blob(digest), "size")
        return None if size is None else int(size)

    async def stream(self, digest: str, start: int, stop: int) -> AsyncGenerator[bytes]:
        """Bytes `start` up to `stop`, a chunk at a time."""
        for index in range(start // CHUNK_BYTES, -(-stop // CHUNK_BYTES)):
            chunk = await self._redis.hget(keys.blob(digest), str(index))
            if not isinstance(chunk, bytes):
                raise MissingBlob(digest)
            offset = index * CHUNK_BYTES
            yield chunk[max(0, start - offset) : stop - offset]

    async def read(self, digest: str, size: int) -> AsyncGenerator[bytes]:
        """The whole blob, a chunk at a time. If it does not have its digest, DamagedBlob follows the last."""
        hasher, count = hashlib.sha256(), 0
        async for chunk in self.stream(digest, 0, size):
            hasher.update(chunk)
            count += len(chunk)
            yield chunk
        if (f"sha256:{hasher.hexdigest()}", count) != (digest, size):
            raise DamagedBlob(f"the stored bytes of {digest} have another digest")

    async def get(self, digest: str) -> bytes:
        if (size := await self.size(digest)) is None:
            raise MissingBlob(digest)
        return b"".join([chunk async for chunk in self.read(digest, size)])

    async def delete(self, digest: str) -> None:
        await self._redis.unlink(keys.blob(digest))


async def _chunks(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The same bytes, cut so that every chunk but the last is CHUNK_BYTES long."""
    pending = bytearray()
    async for piece in pieces:
        pending += piece
        while len(pending) >= CHUNK_BYTES:
            yield bytes(pending[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
    if pending:
        yield bytes(pending)
