"""From the graph of whole tensors to the stages that one device runs.

Needs a placement for every value, or for none. Each operation's own stages are kept, on local extents; an index that
is used as a value gets the shard's offset back; and a reduction over a split axis is followed at once by an all-reduce,
so that whatever comes after it, such as a bias or a division by the count, happens once.
"""

from collections.abc import Hashable, Mapping, Sequence

from api_schemas.mesh import Mesh
from compiler.ir.graph import Function, Operation
from compiler.ir.index import Axis, Index, common_factor
from compiler.ir.node import Node, rewrite
from compiler.ir.reductions import Reduction
from compiler.ir.scalar import Buffer, Load
from compiler.ir.stages import Block, Collective, Origin, Program, Stage, Step, copy
from compiler.sharding.classes import Classes
from compiler.sharding.factors import Factor, choose, factors_of, partial_reducer
from compiler.sharding.layout import Layout, Split, block_of, local_offset
from compiler.sharding.resharding import Shards


def partition(function: Function, meshes: Sequence[Mesh]) -> Program:
    """Each of the program's outputs is a buffer of its own, which is no input."""
    returned, at_exit = function.result.buffers, Origin("return", function.location)
    steps: list[Step] = []
    blocks: dict[Buffer, Block] = {}
    if function.mesh is None:
        steps += [step for operation in function.operations for step in operation.body]
        local = {value: value for value in function.inputs + returned}
        unlifted = function.unlifted
    else:
        splits, homes = _plan_splits(function, meshes[function.mesh])
        # Every device sees the whole file of constants, and takes its block from there.
        homes |= {value: (None,) * len(value.shape) for value in function.constants}
        shards = Shards(homes, steps)
        for value in function.inputs:
            shards.hold(value, homes[value])
        for operation in function.operations:
            _Localiser(operation, splits[operation], shards, steps).run()
        local = {value: shards.at_home(value, at_exit) for value in function.inputs + returned}
        blocks = {local[value]: block_of(value.shape, homes[value]) for value in local if any(homes[value])}
        unlifted = frozenset(map(shards.first, function.unlifted))

    inputs = tuple(local[value] for value in function.inputs)
    outputs: dict[Buffer, None] = {}
    for shard in map(local.__getitem__, returned):
        output = shard
        if shard in outputs or shard in inputs:
            output = Buffer(f"%result{len(outputs)}", shard.shape, shard.dtype)
            steps.append(copy(shard, output, (at_exit,)))
            blocks |= {output: blocks[shard]} if shard in blocks else {}
        outputs[output] = None
    weights = frozenset(local[value] for value in function.weights)
    return Program(function.name, function.symbols, inputs, weights, tuple(outputs), tuple(steps), blocks, unlifted)


def _plan_splits(function: Function, mesh: Mesh) -> tuple[dict[Operation, dict[Factor, Split]], dict[Buffer, Layout]]:
    """The factors that each operation is split along, and the layout of each value.

    Dimensions that are cut together share one count of units, the largest that suits them all. That is how a split of
    `heads * size` columns comes to fall between heads.
    """
    placements = function.placements
    classes = Classes()
    chosen: dict[Operation, dict[Factor, tuple[int, ...]]] = {}
    for operation in function.operations:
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

    def __init__(self, operation: Operation, splits: Mapping[Factor, Split], shards: Shards, steps: list[Step]) -> None:
        self._operation = operation
        self._origin = Origin(operation.op, operation.location)
        self._dims = {dim: split for factor, split in splits.items() for dim in factor.dims}
        self._axes = {axis: split for factor, split in splits.items() for axis in factor.axes}
        self._shards = shards
        self._steps = steps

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
