"""Fusion: decides which stages are computed where they are used (`grouping`), and inlines them there (`merge`).

Inlining never changes a value. `rules` says what keeps a stage out of a kernel, and the manifest repeats the reason.
"""

import dataclasses
from collections.abc import Collection, Sequence

from compiler.fusion.grouping import group_stages
from compiler.fusion.groups import Group
from compiler.fusion.merge import merge
from compiler.ir.scalar import Buffer
from compiler.ir.stages import Program, Step


def fuse(program: Program) -> Program:
    steps, unfused = _fuse(program.steps, program.outputs)
    return dataclasses.replace(program, steps=steps, unfused={**program.unfused, **unfused})


def fuse_setup(program: Program) -> Program:
    setup, unfused = _fuse(program.setup, program.prepared)
    return dataclasses.replace(program, setup=setup, unfused={**program.unfused, **unfused})


def _fuse(steps: Sequence[Step], results: Collection[Buffer]) -> tuple[tuple[Step, ...], dict[Buffer, str]]:
    groups, unfused = group_stages(steps, results)
    return tuple(merge(group) if isinstance(group, Group) else group for group in groups), unfused
