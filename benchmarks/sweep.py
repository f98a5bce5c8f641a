"""Races random shapes against ONNX Runtime, and lists the worst: `python -m benchmarks.sweep [FAMILY ...]`."""

from typing import Annotated

import typer

from benchmarks import tables
from benchmarks.contest import Outcome, race, race_quickly
from benchmarks.engines import ONNX_RUNTIME, OURS
from benchmarks.random_shapes import FAMILIES, draw


def main(
    families: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(FAMILIES)}.")] = None,
    cases: Annotated[int, typer.Option(min=1, help="Of each family.")] = 8,
    seed: int = 0,
    worst: Annotated[int, typer.Option(min=1, help="How many cases to list.")] = 20,
    quick: Annotated[bool, typer.Option("--quick", help="One round of one thread's CPU time.")] = False,
    threads: Annotated[int, typer.Option(min=1)] = 2,
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    target: str = "cpu",
) -> None:
    if unknown := set(families or ()) - FAMILIES.keys():
        raise typer.BadParameter(f"there is no family {', '.join(sorted(unknown))}")

    def run(family: str, number: int) -> Outcome:
        entry = family, draw(family, seed, number), (OURS, ONNX_RUNTIME)
        return race_quickly(*entry, 1, target) if quick else race(*entry, threads, rounds, target)

    results = {family: [run(family, number) for number in range(cases)] for family in families or FAMILIES}
    everything = sorted((outcome for each in results.values() for outcome in each), key=lambda outcome: outcome.ratio)
    print(tables.times({"worst": everything[:worst]}), tables.summary(results | {"all": everything}), sep="\n\n")


if __name__ == "__main__":
    typer.run(main)
