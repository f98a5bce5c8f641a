"""The whole path: start the service, compile a tensor-parallel MLP over HTTP, run it, and check it against NumPy."""

import math
import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import shardforge
from service.background import BackgroundService

MODULE = Path(__file__).with_name("mlp.tvmscript")
MODEL, HIDDEN = 768, 3072

Array = NDArray[np.float32]


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="shardforge-demo-") as folder:
        print("Starting the API, a worker and a private Redis ...", flush=True)
        with BackgroundService(Path(folder), "--workers", "1") as service, shardforge.Client(service.url) as client:
            service.wait_for_workers(1)
            print(f"The service is at {service.url}\n")
            artifact, compile_seconds = request(client)
            show_plan(artifact)
            run(artifact)
            again, hit_seconds = request(client)
            if again.data != artifact.data:
                raise SystemExit("The second request gave other bytes than the first.")
            print(f"  the same bytes, {compile_seconds / hit_seconds:.0f} times sooner")
    print("\nStopped the service.")


def request(client: shardforge.Client) -> tuple[shardforge.Artifact, float]:
    started = time.perf_counter()
    job = client.wait(client.submit(MODULE, mesh="2"))
    artifact = client.download(job)
    seconds = time.perf_counter() - started
    how = "a cache hit" if job.cached else "compiled"
    print(f"POST /v1/jobs with {MODULE.name}, on a mesh of 2: {how}")
    print(f"  {len(artifact.data):,} bytes for {job.target}, downloaded {1000 * seconds:.1f} ms after asking")
    return artifact, seconds


def show_plan(artifact: shardforge.Artifact) -> None:
    function = artifact.info.functions["main"]
    print("\nPlacements, derived from the module's one annotation (S[d]: split along d; R: replicated)")
    for name, placement in function.placements.items():
        print(f"  {name:8}{placement}")
    print("Collectives")
    for collective in function.collectives:
        print(f"  {collective.kind} at line {collective.line}: {collective.cause}")
    print("Kernels")
    for kernel in function.kernels:
        print(f"  {kernel.schedule:12}{', '.join(kernel.ops)}")


def run(artifact: shardforge.Artifact) -> None:
    generator = np.random.default_rng(0)

    def random(*shape: int, scale: float = 1.0) -> Array:
        return generator.standard_normal(shape, np.float32) * np.float32(scale)

    weights = {
        "w1": random(MODEL, HIDDEN, scale=MODEL**-0.5),
        "b1": random(HIDDEN),
        "w2": random(HIDDEN, MODEL, scale=HIDDEN**-0.5),
        "b2": random(MODEL),
    }
    step = shardforge.load(artifact)["main"].bind(**weights)
    inputs = [random(batch, MODEL) for batch in (1, 37, 128)]
    # All timing comes first: NumPy's BLAS threads keep spinning for a while after the reference has used them.
    timings = [statistics.median(timeit.repeat(partial(step, x), number=1, repeat=30)) for x in inputs]

    print("\nThe one artifact at three batch sizes, checked against NumPy in float64")
    for x, seconds in zip(inputs, timings, strict=True):
        result, expected = step(x), reference(x, **weights)
        np.testing.assert_allclose(result, expected, rtol=1e-4, atol=1e-4)
        gflops = 4 * len(x) * MODEL * HIDDEN / seconds / 1e9
        error = np.abs(result - expected).max()
        print(f"  batch {len(x):3}: {1000 * seconds:6.2f} ms, {gflops:5.1f} GFLOP/s, largest error {error:.1e}")
    print()


def reference(x: Array, w1: Array, b1: Array, w2: Array, b2: Array) -> NDArray[np.float64]:
    hidden = x.astype(np.float64) @ w1 + b1
    activated = hidden * (1 + np.vectorize(math.erf)(hidden / math.sqrt(2))) / 2
    return np.asarray(activated @ w2 + b2 + x)


if __name__ == "__main__":
    main()
