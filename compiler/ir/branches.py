"""The step that runs one of two lists of steps."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from compiler.ir.node import find
from compiler.ir.scalar import Buffer, Expr
from compiler.ir.stages import Step

MAX_DEPTH = 63
"""How deep branches may nest. The runtime keeps a workspace for each depth."""


class Branch(Step):
    """Runs the first arm if the condition holds, and else the second. It is the same on every device.

    Either arm writes all of `outputs`. Whatever else it writes is its own, and its checks and effects stay inside it.
    """

    condition: Expr
    """On sizes, or the load of one element."""
    arms: tuple[tuple[Step, ...], ...]

    @cached_property
    def inputs(self) -> tuple[Buffer, ...]:
        steps = [step for arm in self.arms for step in arm]
        written = {buffer for step in steps for buffer in step.outputs}
        read = (*find(self.condition, Buffer), *(buffer for step in steps for buffer in step.inputs))
        return tuple(buffer for buffer in dict.fromkeys(read) if buffer not in written)

    @property
    def has_effect(self) -> bool:
        return any(step.has_effect for arm in self.arms for step in arm)

    def map_arms(self, change: Callable[[Sequence[Step]], Iterable[Step]]) -> Branch:
        return Branch(self.origins, self.outputs, self.condition, tuple(tuple(change(arm)) for arm in self.arms))


def all_steps(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps and those in their arms, in the order of the text."""
    for step in steps:
        yield step
        for arm in step.arms if isinstance(step, Branch) else ():
            yield from all_steps(arm)


def map_steps(change: Callable[[Step], Step], steps: Iterable[Step]) -> tuple[Step, ...]:
    """Changes each step that is no branch, inside arms too."""
    return tuple(
        step.map_arms(lambda arm: map_steps(change, arm)) if isinstance(step, Branch) else change(step)
        for step in steps
    )
