"""Keeps track of the shards of each value that a device holds, and moves data to get the ones that it lacks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from compiler.ir.scalar import Buffer
from compiler.ir.stages import Collective, Origin, Step, copy
from compiler.sharding.layout import Layout, local_offset, local_shape, whole


class Shards:
    """`homes` gives the layout that each value's placement asks for; any other is whole. Moves are added to `steps`."""

    def __init__(self, homes: Mapping[Buffer, Layout]) -> None:
        self.steps: list[Step] = []
        self.first: dict[Buffer, Buffer] = {}
        """The shard of each value that its own op writes."""
        self._homes = homes
        self._held: dict[Buffer, dict[Layout, Buffer]] = {}
        self._history: list[tuple[Buffer, Layout]] = []

    def home(self, value: Buffer) -> Layout:
        return self._homes.get(value, whole(value.shape))

    def hold(self, value: Buffer, layout: Layout) -> Buffer:
        """A new buffer for the device's part of `value`, which the caller fills."""
        name = f"{value.name}.{len(self._history)}" if value in self.first else value.name
        shard = self._held.setdefault(value, {})[layout] = Buffer(name, local_shape(value.shape, layout), value.dtype)
        self.first.setdefault(value, shard)
        self._history.append((value, layout))
        return shard

    @contextmanager
    def region(self) -> Iterator[list[Step]]:
        """Gives the steps of the block, which may not run: the shards that they make are forgotten after it."""
        outer, self.steps, start = self.steps, [], len(self._history)
        yield self.steps
        self.steps = outer
        for value, layout in self._history[start:]:
            self._held[value].pop(layout, None)

    def at_home(self, value: Buffer, origin: Origin) -> Buffer:
        return self.get(value, self.home(value), origin)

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
                self.steps.append(
                    Collective((origin,), (target,), "all_gather", source, split.mesh_axes, cause, dim=dim, chunk=chunk)
                )
        if layout != wanted:
            cut = tuple(None if split else want for split, want in zip(layout, wanted, strict=True))
            self.steps.append(copy(held[layout], self.hold(value, wanted), (origin,), local_offset(value.shape, cut)))
        return held[wanted]
