"""Turns a scheduled program into its host plan."""

from collections.abc import Mapping

from compiler.ir.index import Index
from compiler.ir.plan import Phase, Plan
from compiler.ir.scalar import Buffer
from compiler.ir.stages import Program
from compiler.passes.memory import end_to_end, plan_workspace


def plan_host(program: Program, constants: Mapping[Buffer, int]) -> Plan:
    """`constants` gives the offset of each in the artifact's file of weights."""
    passed = [buffer for buffer in program.inputs + program.outputs if buffer not in constants]
    prepared, prepared_bytes = end_to_end(program.prepared)
    homes: dict[Buffer, tuple[int, Index]] = {buffer: (slot, 0) for slot, buffer in enumerate(passed)}
    homes |= {buffer: (len(passed), offset) for buffer, offset in constants.items()}
    homes |= {buffer: (len(passed) + 1, offset) for buffer, offset in prepared.items()}
    prepare, run = (Phase(steps, *plan_workspace(steps, homes)) for steps in (program.setup, program.steps))
    return Plan(program, len(passed) + 2, homes, prepared_bytes, prepare, run)
