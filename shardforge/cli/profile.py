"""The tables of `shardforge run`: its profile, and the simulator's counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple
from typing import TYPE_CHECKING

from api_schemas.manifest import KernelInfo
from shardforge.cli.inspect import kernel_cells
from shardforge.cli.page import Page

if TYPE_CHECKING:
    from shardforge.simulator import Counts


def print_profile(kernels: Sequence[KernelInfo], launches: Sequence[float]) -> None:
    """The seconds of the launches in their order, and then summed by schedule, with the slowest first."""
    total, page = sum(launches), Page(cuts_tables=False)

    def time_cells(seconds: float) -> tuple[str, str]:
        return f"{1000 * seconds:8.3f}", f"{seconds / (total or 1):6.1%}"

    by_schedule: defaultdict[str, list[float]] = defaultdict(list)
    for kernel, seconds in zip(kernels, launches, strict=True):
        by_schedule[kernel.schedule].append(seconds)
    headings = ("ms".rjust(8), "share".rjust(6))
    page.table(
        (*headings, "kernel", "schedule", "ops"),
        [(*time_cells(seconds), *kernel_cells(kernel)) for kernel, seconds in zip(kernels, launches, strict=True)],
    )
    groups = [*sorted(by_schedule.items(), key=lambda group: -sum(group[1])), ("all", launches)]
    page.table(
        (*headings, "launches", "schedule"), [(*time_cells(sum(times)), len(times), name) for name, times in groups]
    )


def print_counts(kernels: Sequence[KernelInfo], launches: Sequence[Counts | None]) -> None:
    """The accesses of each launch that ran."""
    Page(cuts_tables=False).table(
        ("global", "uncoalesced", "shared", "bank conflicts", "kernel", "schedule", "ops"),
        [(*astuple(counts), *kernel_cells(kernel)) for kernel, counts in zip(kernels, launches, strict=True) if counts],
    )
