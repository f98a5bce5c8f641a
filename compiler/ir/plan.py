"""The host plan: all that a call does, in order, and where each buffer lives."""

from collections.abc import Mapping
from dataclasses import dataclass

from compiler.ir.index import Index
from compiler.ir.scalar import Buffer
from compiler.ir.stages import Program, Step


@dataclass(frozen=True)
class Phase:
    """Checks, launches and collectives, and the offsets of the buffers that live in the workspace meanwhile."""

    steps: tuple[Step, ...]
    offsets: Mapping[Buffer, Index]
    workspace_bytes: Index


@dataclass(frozen=True)
class Plan:
    """The caller passes either phase a table of pointers: the parameters, the results, the file of constants, and
    the memory that `prepare` fills. So the table depends on the function's signature, and not on how it was compiled.
    """

    program: Program
    slots: int
    homes: Mapping[Buffer, tuple[int, Index]]
    """The slot and the offset in bytes of each buffer in the caller's memory."""
    prepared_bytes: Index
    prepare: Phase
    run: Phase
