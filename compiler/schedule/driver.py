"""Schedules every stage of a program with the first rule that accepts it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeAlias

from compiler.ir.index import Symbol
from compiler.ir.loops import THREADS, Kernel, Launch
from compiler.ir.scalar import below
from compiler.ir.shapes import volume
from compiler.ir.stages import Program, Stage, Step
from compiler.machine import Machine
from compiler.schedule.builder import Builder
from compiler.schedule.canonical import canonicalise

Rule: TypeAlias = Callable[[Stage, Machine, Builder], str | None]
"""Emits the loops of a canonical stage that has at least one element; or emits nothing, and says why not."""


class Scheduler:
    """One serves a whole module, so that equal stages share a kernel."""

    def __init__(self, rules: Sequence[Rule], machine: Machine) -> None:
        self._rules = rules
        self._machine = machine
        self._kernels: dict[Stage, tuple[Kernel, str, tuple[tuple[str, str], ...]]] = {}

    def schedule(self, program: Program) -> Program:
        return dataclasses.replace(program, steps=self._launches(program.steps), setup=self._launches(program.setup))

    def _launches(self, steps: Sequence[Step]) -> tuple[Step, ...]:
        return tuple(self._launch(step) if isinstance(step, Stage) else step for step in steps)

    def _launch(self, stage: Stage) -> Step:
        if volume(stage.axes) == 0:
            return Step(stage.origins, stage.outputs)
        canonical = canonicalise(stage)
        if canonical.stage not in self._kernels:
            self._kernels[canonical.stage] = self._kernel(canonical.stage, tuple(canonical.sizes))
        kernel, rule, declined = self._kernels[canonical.stage]
        buffers = tuple(canonical.buffers[buffer] for buffer in kernel.buffers)
        sizes = (*canonical.sizes.values(), THREADS)
        return Launch(
            stage.origins, stage.outputs, kernel, buffers, sizes, below(0, volume(stage.axes)), rule, declined
        )

    def _kernel(self, stage: Stage, sizes: tuple[Symbol, ...]) -> tuple[Kernel, str, tuple[tuple[str, str], ...]]:
        declined: list[tuple[str, str]] = []
        for rule in self._rules:
            builder = Builder()
            if reason := rule(stage, self._machine, builder):
                declined.append((rule.__name__, reason))
                continue
            name, buffers = f"{rule.__name__}_{len(self._kernels)}", stage.inputs + stage.outputs
            kernel = Kernel(name, buffers, (*sizes, THREADS), builder.body, builder.task, tuple(builder.scratch))
            return kernel, rule.__name__, tuple(declined)
        raise AssertionError(f"every rule declined, even the fallback: {declined}")
