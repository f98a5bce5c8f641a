"""Schedules every stage of a program with the first rule that accepts it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeAlias, TypeVar

from compiler.ir.branches import map_steps
from compiler.ir.index import Symbol
from compiler.ir.loops import Kernel, Launch
from compiler.ir.nests import Nest
from compiler.ir.node import substitute
from compiler.ir.scalar import below
from compiler.ir.shapes import volume
from compiler.ir.stages import Program, Stage, Step
from compiler.schedule.builder import Builder
from compiler.schedule.canonical import canonicalise
from compiler.schedule.cost import bytes_moved, flops

_Machine = TypeVar("_Machine")
_Builder = TypeVar("_Builder", bound=Builder)
_Declined: TypeAlias = tuple[tuple[str, str], ...]


class Scheduler(Generic[_Machine, _Builder]):
    """One serves a whole module, so that equal steps share a kernel.

    A rule emits the loops of a canonical stage that has at least one element; or emits nothing, and says why not.
    """

    def __init__(
        self,
        rules: Sequence[Callable[[Stage, _Machine, _Builder], str | None]],
        nest_rule: Callable[[Nest, _Machine, _Builder], None],
        machine: _Machine,
        new_builder: Callable[[], _Builder],
    ) -> None:
        self._rules, self._nest_rule, self._machine, self._new_builder = rules, nest_rule, machine, new_builder
        self._kernels: dict[tuple[Stage | Nest, _Declined], tuple[Kernel, str, _Declined]] = {}

    def schedule(self, program: Program, barred: Mapping[Step, _Declined] | None = None) -> Program:
        """`barred` names the rules that must decline a step, for reasons that lie outside it."""

        def launch(step: Step) -> Step:
            return self._launch(step, (barred or {}).get(step, ())) if isinstance(step, Stage | Nest) else step

        steps, setup = map_steps(launch, program.steps), map_steps(launch, program.setup)
        return dataclasses.replace(program, steps=steps, setup=setup)

    def _launch(self, step: Stage | Nest, barred: _Declined) -> Step:
        if volume(step.axes) == 0:
            return Step(step.origins, step.outputs)
        canonical = canonicalise(step)
        if (key := (canonical.step, barred)) not in self._kernels:
            self._kernels[key] = self._kernel(canonical.step, tuple(canonical.sizes), barred)
        kernel, rule, declined = self._kernels[key]
        buffers = tuple(canonical.buffers[buffer] for buffer in kernel.buffers)
        sizes = substitute(kernel.arguments, canonical.sizes)
        when, cost = below(0, volume(step.axes)), (flops(step), bytes_moved(step))
        return Launch(step.origins, step.outputs, kernel, buffers, sizes, when, rule, declined, *cost)

    def _kernel(
        self, step: Stage | Nest, sizes: tuple[Symbol, ...], barred: _Declined
    ) -> tuple[Kernel, str, _Declined]:
        rule, declined = self._apply_first_rule(step, builder := self._new_builder(), dict(barred))
        return builder.kernel(f"{rule}_{len(self._kernels)}", step.inputs + step.outputs, sizes), rule, declined

    def _apply_first_rule(
        self, step: Stage | Nest, builder: _Builder, barred: Mapping[str, str]
    ) -> tuple[str, _Declined]:
        if isinstance(step, Nest):
            self._nest_rule(step, self._machine, builder)
            return self._nest_rule.__name__, ()
        declined: list[tuple[str, str]] = []
        for rule in self._rules:
            if not (reason := barred.get(rule.__name__) or rule(step, self._machine, builder)):
                return rule.__name__, tuple(declined)
            declined.append((rule.__name__, reason))
        raise AssertionError(f"every rule declined, even the fallback: {declined}")
