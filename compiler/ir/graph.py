"""The first IR: functions as flat SSA over whole tensors, with the names and places that the source gave them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from numpy.typing import NDArray

from api_schemas.diagnostics import Diagnostic
from api_schemas.mesh import Mesh
from compiler.errors import Location
from compiler.ir.index import Symbol
from compiler.ir.placement import Placement
from compiler.ir.scalar import Buffer
from compiler.ir.shapes import Shape
from compiler.ir.stages import Step


@dataclass(frozen=True)
class Port:
    """A parameter or a result, as the caller sees it. Tuples exist only here: the body uses their leaves.

    A scalar is a size, which is then the only one of `sizes`, or else has a buffer without dimensions.
    """

    name: str
    kind: Literal["tensor", "shape", "scalar", "tuple"]
    buffer: Buffer | None = None
    sizes: Shape = ()
    fields: tuple[Port, ...] = ()
    is_weight: bool = False

    def leaves(self) -> Iterator[Port]:
        if self.kind != "tuple":
            yield self
        for port in self.fields:
            yield from port.leaves()

    @property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(port.buffer for port in self.leaves() if port.buffer)


Attribute: TypeAlias = object
"""An op's argument: a buffer, a size, a plain constant, or a tuple of these."""


@dataclass(frozen=True, eq=False)
class Operation:
    """One use of an op. `body` says what it computes; passes read that, and never the op's name."""

    op: str
    arguments: Mapping[str, Attribute]
    operands: tuple[Buffer, ...]
    results: tuple[Buffer, ...]
    body: tuple[Step, ...]
    location: Location | None


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    symbols: tuple[Symbol, ...]
    params: tuple[Port, ...]
    constants: Mapping[Buffer, NDArray[Any]]
    operations: tuple[Operation, ...]
    result: Port
    names: Mapping[str, Buffer]
    """The source's name for each value. Field `i` of a tuple is `name.i`."""
    location: Location | None
    placements: Mapping[Buffer, Placement] = field(default_factory=dict)
    """The annotated values at first, and every value after propagation."""
    unlifted: frozenset[Buffer] = frozenset()
    """Values that each call computes, with all that follows from them, even if they depend on weights alone."""

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return (*(buffer for port in self.params for buffer in port.buffers), *self.constants)

    @property
    def weights(self) -> frozenset[Buffer]:
        return frozenset(self.constants).union(*(port.buffers for port in self.params if port.is_weight))

    @property
    def mesh(self) -> int | None:
        """The index of the mesh that the function runs on, or None if it runs on one device."""
        return next((placement.mesh for placement in self.placements.values()), None)


@dataclass(frozen=True, eq=False)
class Module:
    functions: tuple[Function, ...]
    meshes: tuple[Mesh, ...]
    warnings: tuple[Diagnostic, ...] = ()
