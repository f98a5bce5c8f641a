"""Races Shardforge against its peers: `python -m benchmarks.race [WORKLOAD ...]`.

Each engine runs in a process of its own, with the same number of threads. They take turns, round by round, so that a
change in the machine's speed meets them all; the others are stopped meanwhile, so that no idle thread spins. Every
result is checked against a reference: NumPy in float64 for a kernel, and for a model ONNX Runtime without its rewrites.
"""

import multiprocessing
import os
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from api_schemas.targets import resolve_target
from benchmarks.engines import ENGINES, PEERS
from benchmarks.models import MODELS, Model
from benchmarks.workloads import WORKLOADS, Workload

_ROUND_SECONDS = 0.25
_ENTRANTS: dict[str, Workload | Model] = {**WORKLOADS, **MODELS}
_GROUPS = {"kernels": list(WORKLOADS), "models": list(MODELS)}


def _serve(connection: Connection, engine: str, workload: str, threads: int, target: str) -> None:
    """Answers "result" with the workload's result, and "time" with the median time of a round's calls."""
    run = ENGINES[engine](_ENTRANTS[workload], threads, target)
    while True:
        if connection.recv() == "result":
            connection.send(run())
            continue
        times: list[float] = []
        deadline = time.perf_counter() + _ROUND_SECONDS
        while (started := time.perf_counter()) < deadline or len(times) < 3:
            run()
            times.append(time.perf_counter() - started)
        connection.send(statistics.median(times))


class _Racer:
    def __init__(self, connection: Connection, pid: int) -> None:
        self._connection, self._pid = connection, pid

    def ask(self, question: str) -> Any:
        os.kill(self._pid, signal.SIGCONT)
        self._connection.send(question)
        answer = self._connection.recv()
        os.kill(self._pid, signal.SIGSTOP)
        return answer


@contextmanager
def _racer(*arguments: object) -> Iterator[_Racer]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        assert process.pid is not None
        yield _Racer(ours, process.pid)
    finally:
        process.kill()
        process.join()


def race(name: str, threads: int, rounds: int, target: str) -> dict[str, float]:
    """Each engine's median time for one call, in seconds."""
    workload = _ENTRANTS[name]
    expected = workload.expected()
    with ExitStack() as stack:
        racers = {engine: stack.enter_context(_racer(engine, name, threads, target)) for engine in ENGINES}
        for engine, racer in racers.items():
            result = racer.ask("result")
            if result.shape != expected.shape or not workload.agrees(result, expected):
                raise SystemExit(f"{engine} gives a wrong result for {name}")
        times: dict[str, list[float]] = {engine: [] for engine in racers}
        for number in range(rounds):
            for engine in list(racers)[:: -1 if number % 2 else 1]:
                times[engine].append(racers[engine].ask("time"))
    return {engine: statistics.median(each) for engine, each in times.items()}


def main(
    workloads: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join([*_GROUPS, *_ENTRANTS])}.")] = None,
    threads: int = 2,
    rounds: int = 9,
    target: str = "cpu",
) -> None:
    names = [name for given in workloads or ["kernels"] for name in _GROUPS.get(given, [given])]
    if unknown := set(names) - _ENTRANTS.keys():
        raise typer.BadParameter(f"there is no workload {', '.join(sorted(unknown))}")
    title = f"{threads} threads, {resolve_target(target)}; a ratio above 1 means that Shardforge is faster"
    table = Table(
        "workload", *(f"{engine} (ms)" for engine in ENGINES), *(f"ratio to {peer}" for peer in PEERS), title=title
    )
    for name in names:
        times = race(name, threads, rounds, target)
        ratios = (f"{times[peer] / times['Shardforge']:.2f}" for peer in PEERS)
        table.add_row(_ENTRANTS[name].title, *(f"{seconds * 1000:.3f}" for seconds in times.values()), *ratios)
    Console(width=120).print(table)


if __name__ == "__main__":
    typer.run(main)
