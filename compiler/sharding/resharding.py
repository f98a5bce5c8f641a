"""Keeps track of the shards of each value that a device holds, and moves data to get the ones that it lacks."""

from collections.abc import Mapping

from compiler.ir.scalar import Buffer
from compiler.ir.stages import Collective, Origin, Step, copy
from compiler.sharding.layout import Layout, local_offset, local_shape


class Shards:
    """`homes` gives the layout that each value's placement asks for. Moves are appended to `steps`."""

    def __init__(self, homes: Mapping[Buffer, Layout], steps: list[Step]) -> None:
        self._homes = homes
        self._steps = steps
        self._held: dict[Buffer, dict[Layout, Buffer]] = {}

    def hold(self, value: Buffer, layout: Layout) -> Buffer:
        """A new buffer for the device's part of `value`, which the caller fills."""
        held = self._held.setdefault(value, {})
        name = f"{value.name}.{len(held)}" if held else value.name
        held[layout] = Buffer(name, local_shape(value.shape, layout), value.dtype)
        return held[layout]

    def first(self, value: Buffer) -> Buffer:
        """The shard that the value's own op writes."""
        return next(iter(self._held[value].values()))

    def at_home(self, value: Buffer, origin: Origin) -> Buffer:
        return self.get(value, self._homes[value], origin)

    def get(self, value: Buffer, wanted: Layout, origin: Origin) -> Buffer:
        """Gathers each dimension that is split the wrong way, and then cuts out the device's own block."""
        held = self._held[value]
        if wanted in held:
            return held[wanted]
        layout = min(
            held, key=lambda each: sum(split not in (None, want) for split, want in zip(each, wanted, strict=True))
        )
        for dim, split in enumerate(layout):
            if split not in (None, wanted[dim]) and split:
                source, layout = held[layout], (*layout[:dim], None, *layout[dim + 1 :])
                cause = f"dimension {dim} of a value is split, but {origin.op} needs it " + (
                    "split another way" if any(wanted) else "whole"
                )
                chunk = split.chunk(value.shape[dim])
                target = self.hold(value, layout)
                self._steps.append(
                    Collective((origin,), (target,), "all_gather", source, split.mesh_axes, cause, dim=dim, chunk=chunk)
                )
        if layout != wanted:
            cut = tuple(None if split else want for split, want in zip(layout, wanted, strict=True))
            self._steps.append(copy(held[layout], self.hold(value, wanted), (origin,), local_offset(value.shape, cut)))
        return held[wanted]
