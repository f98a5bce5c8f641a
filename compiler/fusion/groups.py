"""A kernel in the making, and the places where it reads other stages."""

from __future__ import annotations

from dataclasses import dataclass, field

from compiler.ir.contraction import Contraction
from compiler.ir.index import Index, Symbolic
from compiler.ir.stages import Stage


@dataclass(frozen=True)
class Access:
    """One place where a group reads a buffer."""

    indices: tuple[Index, ...]
    """In terms of the root's axes, and of the axes of the reductions around the place."""
    is_factor: bool
    """Whether the place is inside a contraction, which reads each element many times."""
    depth: int
    """How deep the expression around the place is."""


@dataclass(eq=False)
class Group:
    """`root` is written to memory. The `inlined` stages, consumers first, are computed where it needs them."""

    root: Stage
    inlined: list[Stage] = field(default_factory=list)
    size: int = 1
    row: tuple[Symbolic, ...] | None = None
    """The indices that tell one result of the group's reductions from another. All its reductions share them."""
    has_contraction: bool = False

    def take_reduction(self, stage: Stage, indices: tuple[Index, ...]) -> None:
        self.row = row_of(stage, indices)
        self.has_contraction = Contraction.of(stage) is not None


def row_of(stage: Stage, indices: tuple[Index, ...]) -> tuple[Symbolic, ...]:
    pairs = zip(stage.axes, indices, strict=True)
    return tuple(index for axis, index in pairs if isinstance(index, Symbolic) and axis.extent != 1)
