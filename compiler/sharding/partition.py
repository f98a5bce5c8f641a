"""From the graph of whole tensors to the stages that one device runs.

Needs a placement for every value, or for none. Each operation's own stages are kept, on local extents; an index that
is used as a value gets the shard's offset back; and a reduction over a split axis is followed at once by an all-reduce,
so that whatever comes after it, such as a bias or a division by the count, happens once.
"""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

from api_schemas.mesh import Mesh
from compiler.ir.branches import Branch
from compiler.ir.caches import View
from compiler.ir.graph import Function, Operation
from compiler.ir.index import Axis, Index, common_factor
from compiler.ir.node import Node, replace, rewrite
from compiler.ir.reductions import Reduction
from compiler.ir.scalar import Buffer, Expr, Load
from compiler.ir.stages import Collective, Origin, Program, Stage, Step, copy
from compiler.sharding.classes import Classes
from compiler.sharding.factors import Factor, choose, factors_of, partial_reducer
from compiler.sharding.layout import Layout, Split, block_of, local_offset, whole
from compiler.sharding.resharding import Shards

_Splits: TypeAlias = Mapping[Operation, Mapping[Factor, Split]]


def partition(function: Function, meshes: Sequence[Mesh]) -> Program:
    """Each of the program's outputs is a buffer of its own, which is no input."""
    splits, homes = ({}, {}) if function.mesh is None else _plan_splits(function, meshes[function.mesh])
    # Every device sees the whole file of constants, and takes its block from there.
    shards = Shards(homes | {value: whole(value.shape) for value in function.constants})
    inputs = tuple(shards.hold(value, shards.home(value)) for value in function.inputs)
    _emit(function.operations, splits, shards)

    returned, at_exit = function.result.buffers, Origin("return", function.location)
    sources = [shards.at_home(value, at_exit) for value in returned]
    outputs = _own_buffers(sources, shards.steps, at_exit, (f"%result{number}" for number in itertools.count()))
    return Program(
        name=function.name,
        symbols=function.symbols,
        inputs=inputs,
        weights=frozenset(shards.first[value] for value in function.weights),
        outputs=outputs,
        steps=tuple(shards.steps),
        blocks={
            shard: block_of(value.shape, shards.home(value))
            for value, shard in zip(function.inputs + returned, inputs + outputs, strict=True)
            if any(shards.home(value))
        },
        unlifted=frozenset(shards.first[value] for value in function.unlifted),
        caches=function.caches,
    )


def _own_buffers(
    sources: Sequence[Buffer], steps: list[Step], origin: Origin, names: Iterator[str]
) -> tuple[Buffer, ...]:
    """A distinct buffer for each source, that `steps` write to memory of the plan's choice. Adds the copies needed."""
    unclaimed = {buffer for step in steps if not isinstance(step, View) for buffer in step.outputs}
    buffers = []
    for source in sources:
        buffers.append(source if source in unclaimed else Buffer(next(names), source.shape, source.dtype))
        if source not in unclaimed:
            steps.append(copy(source, buffers[-1], (origin,)))
        unclaimed.discard(source)
    return tuple(buffers)


def _emit(operations: Sequence[Operation], splits: _Splits, shards: Shards) -> None:
    for operation in operations:
        if operation.regions:
            _emit_branch(operation, splits, shards)
        elif operation in splits:
            _Localiser(operation, splits[operation], shards).run()
        else:
            # There is no mesh.
            shards.steps += operation.body
            for value in (output for step in operation.body for output in step.outputs):
                shards.hold(value, whole(value.shape))


def _emit_branch(operation: Operation, splits: _Splits, shards: Shards) -> None:
    """Either arm leaves each result in the layout of the branch's own."""
    origin, condition = Origin(operation.op, operation.location), operation.arguments["condition"]
    assert isinstance(condition, Expr)
    local = {value: shards.get(value, whole(value.shape), origin) for value in operation.operands}
    layouts = [shards.home(result) for result in operation.results]
    outputs = tuple(map(shards.hold, operation.results, layouts))
    arms = []
    for region in operation.regions:
        with shards.region() as steps:
            _emit(region.operations, splits, shards)
            sources = [shards.get(value, layout, origin) for value, layout in zip(region.results, layouts, strict=True)]
        written = _own_buffers(sources, steps, origin, (f"{output.name}.copy" for output in outputs))
        arms.append(replace(tuple(steps), dict(zip(written, outputs, strict=True))))
    shards.steps.append(Branch((origin,), outputs, replace(condition, local), tuple(arms)))


def _plan_splits(function: Function, mesh: Mesh) -> tuple[_Splits, dict[Buffer, Layout]]:
    """The factors that each operation is split along, and the layout of each value.

    Dimensions that are cut together share one count of units, the largest that suits them all. That is how a split of
    `heads * size` columns comes to fall between heads.
    """
    placements = function.placements
    classes = Classes()
    chosen: dict[Operation, dict[Factor, tuple[int, ...]]] = {}
    for operation in function.dataflow:
        factors, chosen[operation] = factors_of(operation), {}
        for axis in range(len(mesh.shape)):
            split_dims = {value: placements[value].dims[axis] for value in operation.operands + operation.results}
            if factor := choose(operation, factors, split_dims.get):
                chosen[operation][factor] = (*chosen[operation].get(factor, ()), axis)
        for factor, mesh_axes in chosen[operation].items():
            for value, dim in factor.dims:
                if value in placements and placements[value].mesh_axes(dim) == mesh_axes:
                    classes.join(factor, (value, dim))

    units: dict[Hashable, Index] = {}
    for factor in (factor for factors in chosen.values() for factor in factors):
        key = classes.representative(factor)
        units[key] = common_factor(units.get(key, factor.units), factor.units)

    def split(key: Hashable, mesh_axes: tuple[int, ...], extent: Index) -> Split:
        return Split(mesh, mesh_axes, units.get(classes.representative(key), extent))

    splits = {
        operation: {factor: split(factor, mesh_axes, factor.units) for factor, mesh_axes in factors.items()}
        for operation, factors in chosen.items()
    }
    homes = {
        value: tuple(
            split((value, dim), placement.mesh_axes(dim), size) if dim in placement.dims else None
            for dim, size in enumerate(value.shape)
        )
        for value, placement in placements.items()
    }
    return splits, homes


class _Localiser:
    """Appends one operation's steps, on the device's part of each split factor."""

    def __init__(self, operation: Operation, splits: Mapping[Factor, Split], shards: Shards) -> None:
        self._operation = operation
        self._origin = Origin(operation.op, operation.location)
        self._dims = {dim: split for factor, split in splits.items() for dim in factor.dims}
        self._axes = {axis: split for factor, split in splits.items() for axis in factor.axes}
        self._shards = shards
        self._steps = shards.steps

    def run(self) -> None:
        for step in self._operation.body:
            local = {value: self._shards.get(value, self._layout(value), self._origin) for value in step.inputs}
            local |= {value: self._shards.hold(value, self._layout(value)) for value in step.outputs}
            if isinstance(step, Stage):
                self._stage(step, local)
            else:
                self._steps.append(rewrite(step, local.get))

    def _layout(self, value: Buffer) -> Layout:
        return tuple(self._dims.get((value, dim)) for dim in range(len(value.shape)))

    def _stage(self, stage: Stage, local: Mapping[Buffer, Buffer]) -> None:
        splits = {axis: split for (owner, axis), split in self._axes.items() if owner is stage}
        own = {axis: Axis(axis.name, split.length(axis.extent)) for axis, split in splits.items()}
        in_whole = {axis: own[axis] + split.start(axis.extent) for axis, split in splits.items()}
        binders = {index: own[axis] for axis, index in in_whole.items()}

        def localise(node: Node) -> Node | Index | None:
            match node:
                case Axis():
                    return in_whole.get(node)
                case Load(buffer=value, indices=indices):
                    starts = local_offset(value.shape, self._layout(value))
                    return local[value][tuple(index - start for index, start in zip(indices, starts, strict=True))]
                case Reduction(reducer=reducer, axes=axes, start=start, elements=elements):
                    return Reduction(reducer, tuple(binders.get(axis, axis) for axis in axes), start, elements)
            return None

        axes, values = tuple(own.get(axis, axis) for axis in stage.axes), rewrite(stage.values, localise)
        outputs = tuple(local[value] for value in stage.outputs)
        pending = sorted({each for axis in splits if axis not in stage.axes for each in splits[axis].mesh_axes})
        if not pending:
            self._steps.append(Stage(stage.origins, outputs, axes, values))
            return
        partial = Buffer(f"{outputs[0].name}.partial", outputs[0].shape, outputs[0].dtype)
        cause = f"{self._operation.op} reduces an axis that is split, so each device holds a partial result"
        reducer = partial_reducer(stage) or ""
        self._steps.append(Stage(stage.origins, (partial,), axes, values))
        self._steps.append(Collective(stage.origins, outputs, "all_reduce", partial, tuple(pending), cause, reducer))
