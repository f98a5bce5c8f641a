"""Gives every value a placement, from the few that are annotated.

A split spreads along the factors of each operation, forwards and backwards, until it meets an annotation or another
split on the same mesh axis. What no split reaches is replicated. Nothing here can conflict: where neighbours
disagree, partitioning moves the data.
"""

import dataclasses
import fnmatch
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence

from api_schemas.mesh import Mesh
from compiler.errors import UserError, suggestion
from compiler.ir.graph import Function, Module, Operation
from compiler.ir.placement import Placement
from compiler.ir.scalar import Buffer
from compiler.sharding.factors import choose, factors_of


def propagate(module: Module, requested: Mapping[str, str]) -> Module:
    """`requested` holds the mesh config's placements, by name or glob. They add to the module's annotations."""
    names = {name for function in module.functions for name in function.names}
    for pattern in requested:
        if not _matching(pattern, names):
            hint = suggestion(pattern, names) or "name a parameter or an assigned value, exactly or by glob"
            raise UserError(f"the mesh config places {pattern!r}, which names no value", hint)
    if not module.meshes and not requested:
        return module

    functions, warnings = [], list(module.warnings)
    for function in module.functions:
        annotations = {**function.placements, **dict(_requested_placements(function, requested, module.meshes))}
        if not annotations:
            message = f"{function.name} has a mesh but no annotation, so everything is replicated"
            hint = "annotate a value with R.dist.annotate_sharding, or in the mesh config's placements"
            warnings.append(UserError(message, hint, function.location).diagnostic("warning"))
        mesh = _only_mesh(function, annotations)
        placements = _spread(function, annotations, mesh, len(module.meshes[mesh].shape))
        functions.append(dataclasses.replace(function, placements=placements))
    return Module(tuple(functions), module.meshes, tuple(warnings))


def _matching(pattern: str, names: Mapping[str, object] | set[str]) -> list[str]:
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _requested_placements(
    function: Function, requested: Mapping[str, str], meshes: Sequence[Mesh]
) -> Iterator[tuple[Buffer, Placement]]:
    """A later placement overrides an earlier one: exact names come last, after globs from the shortest up."""
    for pattern in sorted(requested, key=lambda pattern: (pattern in function.names, len(pattern), pattern)):
        for name in _matching(pattern, function.names):
            value = function.names[name]
            try:
                yield value, Placement.parse(requested[pattern], meshes, len(value.shape))
            except UserError as error:
                raise UserError(f"the mesh config's placement of {name}: {error.message}", error.hint) from None


def _only_mesh(function: Function, annotations: Mapping[Buffer, Placement]) -> int:
    first, *others = dict.fromkeys(placement.mesh for placement in annotations.values()) or [0]
    if others:
        elsewhere = {value for value, placement in annotations.items() if placement.mesh != first}
        places = (operation.location for operation in function.dataflow if elsewhere.intersection(operation.results))
        raise UserError(
            f"{function.name} uses both mesh[{first}] and mesh[{others[0]}]; a function runs on one mesh",
            "give each pipeline stage a function of its own",
            next(places, function.location),
        )
    return first


def _spread(
    function: Function, annotations: Mapping[Buffer, Placement], mesh: int, mesh_rank: int
) -> dict[Buffer, Placement]:
    factors = {operation: factors_of(operation) for operation in function.dataflow}
    neighbours: defaultdict[Buffer, list[Operation]] = defaultdict(list, {value: [] for value in function.inputs})
    for operation in function.dataflow:
        for value in operation.operands + operation.results:
            neighbours[value].append(operation)

    def spread_over(mesh_axis: int) -> dict[Buffer, int | None]:
        split = {value: placement.dims[mesh_axis] for value, placement in annotations.items()}

        def visit(operation: Operation, values: tuple[Buffer, ...]) -> list[Buffer]:
            factor = choose(operation, factors[operation], split.get)
            reached = {
                value: dim for value, dim in (factor.dims if factor else ()) if value in values and value not in split
            }
            split.update(reached)
            return list(reached)

        # One sweep forwards comes first, so that an annotation upstream of a value beats one downstream.
        for operation in function.dataflow:
            visit(operation, operation.results)
        pending, waiting = deque(reversed(function.dataflow)), set(function.dataflow)
        while pending:
            waiting.remove(operation := pending.popleft())
            for value in visit(operation, operation.operands + operation.results):
                pending += (again := [each for each in dict.fromkeys(neighbours[value]) if each not in waiting])
                waiting.update(again)
        return split

    splits = [spread_over(mesh_axis) for mesh_axis in range(mesh_rank)]
    return {value: Placement(mesh, tuple(split.get(value) for split in splits)) for value in neighbours}
