"""Takes one build from its record to its published result."""

import logging
import time
from contextlib import suppress

from redis import RedisError

from api_schemas.jobs import StageTiming
from store.builds import Attempt
from store.connection import Store
from worker import failures
from worker.messages import StageEnded
from worker.sandbox import Result, Sandbox
from worker.settings import WorkerSettings

logger = logging.getLogger(__name__)


class Builder:
    def __init__(self, name: str, lane: str, store: Store, sandbox: Sandbox, settings: WorkerSettings) -> None:
        self._name, self._lane = name, lane
        self._store = store
        self._sandbox = sandbox
        self._max_attempts, self._lease_seconds = settings.max_attempts, settings.lease_seconds

    async def build(self, build_id: str) -> None:
        """If Redis or the worker is lost on the way, the build stays open, and is delivered again."""
        try:
            await self._attempt(build_id)
        except RedisError as error:
            logger.warning("build %s is left for another attempt: %s", build_id, error)

    async def _attempt(self, build_id: str) -> None:
        attempt = await self._store.builds.start(build_id, self._name, self._lane, self._lease_seconds)
        if attempt is None:
            return
        started = time.monotonic()
        compiler = attempt.compiler
        if attempt.number > self._max_attempts:
            outcome = Result(None, [failures.too_many_attempts(self._max_attempts)])
        else:
            compiler = await self._sandbox.ready(attempt.spec.target)
            outcome = await self._compile(attempt)
        await self._store.builds.finish(attempt, compiler, outcome.artifact, outcome.diagnostics)

        result = "succeeded" if outcome.artifact else f"failed ({outcome.diagnostics[0].message[:200]!r})"
        logger.info("build %s %s in %.0f ms", build_id, result, 1000 * (time.monotonic() - started))
        if compiler != attempt.compiler:
            logger.warning(
                "build %s is not cached: the API runs another version of the compiler or its tools", build_id
            )

    async def _compile(self, attempt: Attempt) -> Result:
        stages: list[StageTiming] = []

        async def on_stage(stage: StageEnded) -> None:
            stages.append(stage.timing)
            with suppress(RedisError):  # Redis may well be back by the time that the result is ready
                await self._store.builds.progress(attempt, stages, stage.dump)

        return await self._sandbox.compile(attempt.spec, self._store.blobs, on_stage)
