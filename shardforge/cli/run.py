"""`shardforge run`."""

import time
from pathlib import Path
from typing import Annotated

import typer

import shardforge
from shardforge.cli.exits import fail, prepare_output, using_file
from shardforge.cli.inspect import ArtifactPath, open_artifact

_DEFAULT_SIZE = 8


def run_command(
    path: ArtifactPath,
    entry: Annotated[
        str | None, typer.Option(metavar="NAME", show_default="main, or the only one", help="The function to call.")
    ] = None,
    inputs: Annotated[
        Path | None,
        typer.Option(
            metavar="IN.npz", show_default="seeded random values", help="Arrays by parameter name, or as in0, in1, ..."
        ),
    ] = None,
    outputs: Annotated[
        Path | None, typer.Option(metavar="OUT.npz", help="Save the results there, as out0, out1, ...")
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=N", show_default=str(_DEFAULT_SIZE), help="A symbolic size of the random inputs."),
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, show_default="one a core")] = None,
) -> None:
    """Call a function of an artifact once."""
    from shardforge.cli import arrays

    if inputs and size:
        fail("--size shapes the random inputs; with --inputs, the arrays decide the sizes")
    artifact = open_artifact(path)
    if outputs:
        prepare_output(outputs, path, inputs)
    entry = _choose_entry(list(artifact.info.functions), entry)
    try:
        function = shardforge.load(artifact, threads=threads)[entry]
        wanted = arrays.leaves(function.info.params)
        if inputs:
            with using_file(inputs, "read"):
                given = arrays.read_arrays(inputs, wanted)
        else:
            sizes = _choose_sizes(arrays.symbols(wanted), size or [])
            given = arrays.random_arrays(wanted, sizes)
            chosen = "".join(f", {name}={number}" for name, number in sizes.items())
            print(f"no --inputs given: using random ones (seed {arrays.SEED}{chosen})")
        arguments = arrays.assemble(function.info.params, iter(given))
        started = time.perf_counter()
        returned = function(*arguments)
        seconds = time.perf_counter() - started
    except (ValueError, TypeError, ArithmeticError, LookupError, MemoryError, RuntimeError) as error:
        fail(error)

    results = {f"out{index}": array for index, array in enumerate(arrays.flatten(returned))}
    if outputs:
        with using_file(outputs, "write"):
            arrays.write_arrays(outputs, results)
    for name, array in results.items():
        print(f"{name}: {arrays.summarize(array)}")
    print(f"{entry} took {1000 * seconds:.2f} ms, with the preparation of its weights")


def _choose_entry(names: list[str], asked: str | None) -> str:
    entry = asked or (names[0] if len(names) == 1 else "main")
    if entry not in names:
        fail(f"the artifact has no function {entry!r}; pass --entry with one of: {', '.join(names)}")
    return entry


def _choose_sizes(symbols: list[str], asked: list[str]) -> dict[str, int]:
    sizes = dict.fromkeys(symbols, _DEFAULT_SIZE)
    for text in asked:
        name, _, number = text.partition("=")
        if name not in sizes or not number.isdecimal():
            fail(f"--size takes NAME=N, not {text!r}; the symbolic sizes are: {', '.join(symbols) or 'none'}")
        sizes[name] = int(number)
    return sizes
