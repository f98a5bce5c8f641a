"""Joins neighbouring kernels that read the same buffer over the same loops, such as those for the parts of a split."""

from collections.abc import Iterable

from compiler.ir.stages import Stage, Step

_MOST_OUTPUTS = 8


def join_siblings(steps: Iterable[Step]) -> tuple[Step, ...]:
    joined: list[Step] = []
    for step in steps:
        if joined and isinstance(first := joined[-1], Stage) and isinstance(step, Stage) and _are_siblings(first, step):
            origins = (*dict.fromkeys(first.origins[:-1] + step.origins[:-1]), step.origins[-1])
            joined[-1] = Stage(origins, first.outputs + step.outputs, step.axes, first.values + step.values)
        else:
            joined.append(step)
    return tuple(joined)


def _are_siblings(first: Stage, second: Stage) -> bool:
    """Only stages of one op are joined: they are alike enough for one schedule to suit both."""
    return (
        (first.axes, first.origins[-1]) == (second.axes, second.origins[-1])
        and not (first.reductions or second.reductions)
        and len(first.outputs + second.outputs) <= _MOST_OUTPUTS
        and not set(first.inputs).isdisjoint(second.inputs)
        and set(first.outputs).isdisjoint(second.inputs)
    )
