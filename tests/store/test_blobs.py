import random

import pytest

from api_schemas.jobs import digest_of
from store import keys
from store.blobs import CHUNK_BYTES
from store.errors import DamagedBlob, MissingBlob

pytestmark = pytest.mark.anyio


async def pieces(*parts):
    for part in parts:
        yield part


async def test_blobs_of_awkward_sizes_come_back_whole(store):
    for size in (0, 1, CHUNK_BYTES - 1, CHUNK_BYTES, 2 * CHUNK_BYTES + 1):
        data = random.Random(size).randbytes(size)
        info = await store.blobs.put(data)
        assert (info.digest, info.size) == (digest_of(data), size)
        assert await store.blobs.get(info.digest) == data
        assert await store.redis.ttl(keys.blob(info.digest)) == -1


async def test_pieces_are_cut_into_chunks_and_any_range_can_be_read(store):
    data = random.Random(0).randbytes(2 * CHUNK_BYTES + 5)
    info = await store.blobs.put_stream(pieces(data[:7], b"", data[7:-1], data[-1:]), expected=digest_of(data))
    assert [await store.redis.hstrlen(keys.blob(info.digest), str(n)) for n in range(3)] == [CHUNK_BYTES] * 2 + [5]
    for start, stop in [(0, 1), (CHUNK_BYTES - 1, CHUNK_BYTES + 1), (CHUNK_BYTES, 2 * CHUNK_BYTES), (3, len(data))]:
        assert b"".join([chunk async for chunk in store.blobs.stream(info.digest, start, stop)]) == data[start:stop]


async def test_an_upload_that_fails_leaves_nothing(store):
    async def cut_short():
        yield bytes(CHUNK_BYTES)
        raise ConnectionResetError

    before = set(await store.redis.keys())
    with pytest.raises(DamagedBlob, match="digest"):
        await store.blobs.put_stream(pieces(b"this"), expected=digest_of(b"that"))
    with pytest.raises(ConnectionResetError):
        await store.blobs.put_stream(cut_short())
    assert set(await store.redis.keys()) == before


async def test_an_upload_that_lost_its_start_is_not_committed(store):
    async def stalled():
        yield bytes(CHUNK_BYTES)
        await store.redis.delete(*await store.redis.keys(keys.upload("*")))
        yield b"end"

    with pytest.raises(DamagedBlob, match="expired"):
        await store.blobs.put_stream(stalled())


async def test_missing_and_damaged_blobs_are_told_apart(store):
    with pytest.raises(MissingBlob):
        await store.blobs.get(digest_of(b"never stored"))
    info = await store.blobs.put(b"good")
    await store.redis.hset(keys.blob(info.digest), "0", b"evil")
    with pytest.raises(DamagedBlob):
        await store.blobs.get(info.digest)
