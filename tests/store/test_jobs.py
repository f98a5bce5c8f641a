import asyncio

import pytest

from api_schemas.diagnostics import Diagnostic
from api_schemas.jobs import BuildSpec, StageTiming, digest_of
from store import keys
from store.cache_key import cache_key
from store.errors import MissingBlob, NotOffered

pytestmark = pytest.mark.anyio

MODULE = b"a module"
PARSED = [StageTiming(name="parse", seconds=0.5)]


def spec(**changes):
    return BuildSpec(**{"module": digest_of(MODULE), "mesh": "2", "target": "cpu:aarch64", "options": {}} | changes)


@pytest.fixture
async def submit(store):
    await store.blobs.put(MODULE)
    return lambda name=None: store.submit(spec(), "v1", name, {})


async def succeed(store, job, compiler="v1"):
    attempt = await store.builds.start(job.build, "worker")
    await store.builds.finish(attempt, compiler, await store.blobs.put(b"artifact"), [])
    return await store.jobs.get(job.id)


def test_every_part_of_a_request_is_in_its_cache_key():
    variants = [
        spec(),
        spec(module=digest_of(b"another")),
        spec(mesh=None),
        spec(mesh="1x2"),
        spec(mesh={"meshes": [{"shape": [2]}], "placements": {"x": "S[0]"}}),
        spec(target="cpu:x86-64-v3"),
        spec(options={"weights": ["w"]}),
        spec(options={"shapes": {"x": [1]}}),
    ]
    assert len({cache_key(variant, compiler) for variant in variants for compiler in "ab"}) == 2 * len(variants)
    assert cache_key(spec(mesh={"meshes": [{"shape": [2]}]}), "a") == cache_key(spec(mesh="2"), "a")


async def test_identical_requests_share_one_build_and_then_hit_the_cache(store, submit):
    jobs = await asyncio.gather(*(submit() for _ in range(200)))
    assert len({job.id for job in jobs}) == 200
    assert {(job.build, job.state, job.cached) for job in jobs} == {(jobs[0].build, "queued", False)}
    assert await store.redis.xlen(f"{keys.QUEUE}:stream") == 1

    done = await succeed(store, jobs[0])
    assert (await store.jobs.get(jobs[-1].id)).artifact == done.artifact
    hit = await submit()
    assert (hit.cached, hit.state, hit.artifact) == (True, "succeeded", done.artifact)
    assert hit.created_at == hit.finished_at


async def test_a_job_whose_module_is_not_stored_is_not_recorded(store):
    with pytest.raises(MissingBlob):
        await store.submit(spec(), "v1", None, {})
    assert await store.redis.zcard(keys.JOBS) == 0


async def test_the_first_result_stands(store, submit):
    job = await submit()
    stale = await store.builds.start(job.build, "lost worker")
    done = await succeed(store, job)
    await store.builds.progress(stale, PARSED, "late")
    await store.builds.finish(stale, "v1", None, [Diagnostic(message="late")])
    assert await store.builds.start(job.build, "third worker") is None
    assert await store.jobs.get(job.id) == done
    assert (await submit()).cached


async def test_only_the_latest_attempt_reports_progress(store, submit):
    job = await submit()
    first, second = [await store.builds.start(job.build, worker) for worker in "ab"]
    await store.builds.progress(second, PARSED, "second")
    await store.builds.progress(first, PARSED, "first")
    assert await store.builds.dump(job.build, "parse") == "second"


async def test_failures_lost_artifacts_and_the_work_of_another_compiler_are_built_again(store, submit):
    failed = await submit()
    await store.builds.finish(await store.builds.start(failed.build, "w"), "v1", None, [Diagnostic(message="no")])
    foreign = await succeed(store, await submit(), compiler="v2")
    lost = await succeed(store, await submit())
    await store.blobs.delete(lost.artifact.digest)
    again = await submit()
    assert len({failed.build, foreign.build, lost.build, again.build}) == 4
    assert (foreign.state, again.state) == ("succeeded", "queued")
    assert (await store.jobs.get(failed.id)).diagnostics == [Diagnostic(message="no")]


async def test_a_build_that_was_recorded_but_never_queued_is_found(store, submit):
    job = await store.jobs.record(spec(), "v1", None, {})
    delivered = asyncio.Queue()
    await store.requeue_stranded("cpu")
    await store.requeue_stranded("cpu")
    assert await store.redis.xlen(f"{keys.QUEUE}:stream") == 1
    consumer = asyncio.create_task(store.queues["cpu"].consume("worker", 10, delivered.put))
    assert await asyncio.wait_for(delivered.get(), 60) == job.build
    consumer.cancel()
    await asyncio.wait([consumer])


async def test_a_build_goes_into_each_lane_that_can_serve_it(store, submit):
    async def lengths():
        return [await store.redis.xlen(f"{keys.queue(lane)}:stream") for lane in ("cpu", "cuda")]

    await store.submit(spec(target="cuda"), "v1", None, {})
    await store.requeue_stranded("cpu")
    assert await lengths() == [0, 1]
    await submit()
    assert await lengths() == [1, 2]
    await store.offers.renew("worker", "cuda")
    await store.submit(spec(mesh="3"), "v1", None, {})
    assert await lengths() == [1, 3]


async def test_another_lane_takes_a_build_over_only_from_a_silent_worker(store, submit):
    job = await submit()
    await store.offers.renew("first", "cuda")
    assert (await store.builds.start(job.build, "first", "cuda", 10)).number == 1
    assert await store.builds.start(job.build, "second", "cpu", 10) is None
    await store.redis.zincrby(keys.WORKERS, -12_000, "cuda first")
    assert (await store.builds.start(job.build, "second", "cpu", 10)).number == 2


async def test_a_target_that_is_no_longer_offered_is_served_only_from_the_cache(store, submit):
    await succeed(store, await submit())
    await store.offers.renew("worker", "cpu")
    await store.redis.zincrby(keys.OFFERS, -30_000, spec().target)
    assert (await store.submit(spec(mesh="3"), "v1", None, {}, offer_seconds=60)).state == "queued"
    assert (await store.submit(spec(), "v1", None, {}, offer_seconds=20)).cached
    for refused, seconds in ((spec(mesh="3"), 20), (spec(target="cuda"), 60)):
        with pytest.raises(NotOffered):
            await store.submit(refused, "v1", None, {}, offer_seconds=seconds)
    assert await store.redis.zcard(keys.JOBS) == 3


async def test_a_follower_is_woken_by_each_change(store, submit, monkeypatch):
    monkeypatch.setattr("store.changes._RECHECK_SECONDS", 3600)
    job = await submit()
    changes = store.jobs.follow(job)
    async with asyncio.timeout(60):
        assert (await anext(changes)).state == "queued"
        attempt = await store.builds.start(job.build, "worker")
        assert (await anext(changes)).state == "running"
        await store.builds.progress(attempt, PARSED, "ir")
        assert (await anext(changes)).stages == PARSED
        await store.builds.finish(attempt, "v1", None, [])
        assert [last.state async for last in changes] == ["failed"]


@pytest.mark.parametrize("limit", [1, 7, 100, 500])
async def test_pages_hold_every_wanted_job_once_newest_first(store, submit, limit, monkeypatch):
    monkeypatch.setattr("store.jobs._MOST_SCANNED", 100)
    jobs = [await submit(name=str(number % 5)) for number in range(205)]
    found, cursor = [], None
    while True:
        page = await store.jobs.page(lambda job: job.name == "4", limit, cursor)
        assert len(page.jobs) <= limit
        found += [job.id for job in page.jobs]
        if page.next_cursor is None:
            break
        cursor = int(page.next_cursor)
    assert found == [job.id for job in reversed(jobs) if job.name == "4"]
