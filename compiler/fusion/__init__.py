"""Fusion: decides which stages are computed where they are used (`grouping`), and inlines them there (`merge`).

Inlining never changes a value. `rules` says what keeps a stage out of a kernel, and the manifest repeats the reason.
"""

import dataclasses
from collections.abc import Collection, Sequence
from functools import partial

from compiler.fusion.grouping import group_stages
from compiler.fusion.groups import Group
from compiler.fusion.merge import merge
from compiler.fusion.siblings import join_siblings
from compiler.ir.branches import Branch
from compiler.ir.scalar import Buffer
from compiler.ir.stages import Program, Step


def fuse(program: Program) -> Program:
    unfused = dict(program.unfused)
    return dataclasses.replace(program, steps=_fuse(program.steps, program.outputs, unfused), unfused=unfused)


def fuse_setup(program: Program) -> Program:
    unfused = dict(program.unfused)
    return dataclasses.replace(program, setup=_fuse(program.setup, program.prepared, unfused), unfused=unfused)


def _fuse(steps: Sequence[Step], results: Collection[Buffer], unfused: dict[Buffer, str]) -> tuple[Step, ...]:
    """Each arm of a branch is fused on its own. Adds to `unfused`."""
    groups, reasons = group_stages(steps, results)
    unfused.update(reasons)

    def fused(part: Group | Step) -> Step:
        if isinstance(part, Branch):
            return part.map_arms(partial(_fuse, results=part.outputs, unfused=unfused))
        return merge(part) if isinstance(part, Group) else part

    return join_siblings(map(fused, groups))
