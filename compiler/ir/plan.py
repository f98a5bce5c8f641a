"""The host plan: all that a call does, in order, and where each buffer lives."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.ir.index import Index
from compiler.ir.scalar import Buffer
from compiler.ir.stages import Program, Step


@dataclass(frozen=True)
class Phase:
    """Checks, launches and collectives. Buffers that are not in the plan's `slots` are in the workspace."""

    steps: tuple[Step, ...]
    offsets: Mapping[Buffer, Index]
    workspace_bytes: Index


@dataclass(frozen=True)
class Plan:
    program: Program
    slots: tuple[Buffer, ...]
    """The table of buffers that the caller passes to either phase."""
    prepare: Phase
    run: Phase
