"""Turns a scheduled program into its host plan."""

from compiler.ir.plan import Phase, Plan
from compiler.ir.stages import Program
from compiler.passes.memory import plan_workspace


def plan_host(program: Program) -> Plan:
    slots = program.inputs + program.prepared + program.outputs
    prepare, run = (Phase(steps, *plan_workspace(steps, set(slots))) for steps in (program.setup, program.steps))
    return Plan(program, slots, prepare, run)
