"""The line that shows a compile's progress on a terminal. Elsewhere it prints nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from api_schemas.jobs import StageTiming

ShowProgress = Callable[[str, Sequence[StageTiming]], None]
"""Takes what is going on, such as "queued", and the stages that have ended."""

_STAGES_SHOWN = 3


@contextmanager
def progress_line(title: str) -> Iterator[ShowProgress]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda activity, stages: None
        return
    columns = (
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", style="bold", markup=False),
        TextColumn("{task.fields[stages]}", style="dim", markup=False),
    )
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
        line = progress.add_task(title, stages="")

        def show(activity: str, stages: Sequence[StageTiming]) -> None:
            ended = "  ".join(f"✓ {stage.name}" for stage in stages[-_STAGES_SHOWN:])
            progress.update(line, description=f"{title}: {activity}", stages=ended, refresh=True)

        yield show
