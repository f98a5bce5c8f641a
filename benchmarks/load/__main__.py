import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.load import compiles, requests

_TRIALS = {
    "kills": compiles.kills,
    "burst": compiles.burst,
    "workers": compiles.workers,
    "hits": requests.hits,
    "listing": requests.listing,
    "transfer": requests.transfer,
}


def main(trials: Annotated[list[str] | None, typer.Argument(help=f"Any of {', '.join(_TRIALS)}.")] = None) -> None:
    """Each trial starts a service of its own, and fails if any answer is wrong."""
    if unknown := set(trials or ()) - _TRIALS.keys():
        raise typer.BadParameter(f"there is no trial {', '.join(sorted(unknown))}")
    for name in trials or _TRIALS:
        with tempfile.TemporaryDirectory(prefix="shardforge-bench-") as folder:
            print(f"{name}: {_TRIALS[name](Path(folder))}", flush=True)


typer.run(main)
