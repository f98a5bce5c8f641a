"""Puts a stage in the form that schedule rules read, which is the same for stages that differ only in names.

Buffers are flat, neighbouring axes are merged where memory allows, and a load that only a guard keeps in bounds is
marked as a `Probe`. After that any subexpression may be evaluated anywhere, whichever arm of a `Select` it is in.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from compiler.ir.axes import merge_axes, split_axes
from compiler.ir.index import Axis, Symbol
from compiler.ir.nests import Fill, Nest, Store
from compiler.ir.node import Node, find, rebuild, replace, rewrite, substitute, walk
from compiler.ir.reductions import Reduction
from compiler.ir.scalar import Buffer, Checked, Expr, Load, Select
from compiler.ir.shapes import flatten
from compiler.ir.stages import Stage

_SHORTEST_INNER_LOOP = 8


class Probe(Load):
    """A load that may be out of bounds, and then touches no memory."""


@dataclass(frozen=True)
class Canonical:
    step: Stage | Nest
    buffers: dict[Buffer, Buffer]
    sizes: dict[Symbol, Symbol]
    """Each of the step's names, with what it stands for."""


def canonicalise(step: Stage | Nest) -> Canonical:
    owned = step.inputs + step.outputs + (step.temporaries if isinstance(step, Nest) else ())
    flat = {buffer: Buffer(f"b{number}", (buffer.size,), buffer.dtype) for number, buffer in enumerate(owned)}
    result = _flat_stage(step, flat) if isinstance(step, Stage) else _flat_nest(step, flat)
    symbols = {symbol: Symbol(f"s{number}") for number, symbol in enumerate(find(result, Symbol))}
    buffers = {substitute(renamed, symbols): buffer for buffer, renamed in flat.items()}
    return Canonical(substitute(result, symbols), buffers, {renamed: symbol for symbol, renamed in symbols.items()})


def _flat_stage(stage: Stage, flat: Mapping[Buffer, Buffer]) -> Stage:
    values = rewrite(stage.values, lambda node: flat[node.buffer][node.offset] if isinstance(node, Load) else None)
    values = rewrite(_mark_probes(values), _merge_reduction_axes)
    axes, finer = split_axes(stage.axes, None if stage.reductions else values, _SHORTEST_INNER_LOOP)
    axes, coarser = merge_axes(axes, values := substitute(values, finer))
    result = Stage((), tuple(flat[output] for output in stage.outputs), axes, substitute(values, coarser))
    bound = [axis for reduction in result.reductions for axis in reduction.axes]
    groups = (("i", axes), ("k", bound))
    return replace(
        result, {axis: Axis(f"{prefix}{n}", axis.extent) for prefix, each in groups for n, axis in enumerate(each)}
    )


def _flat_nest(nest: Nest, flat: Mapping[Buffer, Buffer]) -> Nest:
    def flattened(node: Node) -> Node | None:
        match node:
            case Load(buffer=buffer, offset=offset):
                return (Load if node.is_in_bounds else Probe)(flat[buffer], (offset,))
            case Store(buffer=buffer, indices=indices, value=value):
                return Store(flat[buffer], (flatten(indices, buffer.shape),), value)
            case Fill():
                return replace(node, flat)
        return None

    return Nest(
        (), replace(nest.outputs, flat), nest.axes, replace(nest.temporaries, flat), rewrite(nest.body, flattened)
    )


def _mark_probes(values: tuple[Expr, ...]) -> tuple[Expr, ...]:
    arms: list[Expr] = []
    for node in walk(values):
        if isinstance(node, Select | Checked):
            arms += (node.if_true, node.if_false) if isinstance(node, Select) else (node.value,)
    guarded = {load for load in find(tuple(arms), Load) if not load.is_in_bounds}
    done: dict[Node, Any] = {}
    for node in walk(values if guarded else ()):
        rebuilt = rebuild(node, done)
        done[node] = Probe(*rebuilt.fields) if node in guarded else rebuilt
    return tuple(done.get(value, value) for value in values)


def _merge_reduction_axes(node: Node) -> Reduction | None:
    if not isinstance(node, Reduction):
        return None
    axes, coarser = merge_axes(node.axes, node.elements)
    return Reduction(node.reducer, axes, node.start, substitute(node.elements, coarser))
