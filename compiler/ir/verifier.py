"""Checks what every pass may assume, and must leave true. The tests run it after each pass.

- Each buffer is written once, and before anything reads it; no input is written; every output is.
- A step mentions no variable but the function's symbols and the device's position.
- A stage has a value of the right dtype for each output, and a point for each of its elements.
- A load has an index for each dimension.
- An operation reads only its operands, and a placement splits only dimensions that exist.
- Each buffer of a plan is either the caller's or in the workspace.
"""

from collections.abc import Iterable, Sequence

from compiler.ir.graph import Function, Module
from compiler.ir.index import Symbol
from compiler.ir.loops import THREADS
from compiler.ir.plan import Plan
from compiler.ir.scalar import Buffer
from compiler.ir.shapes import DEVICE, volume
from compiler.ir.stages import Program, Stage, Step


class InvalidIR(AssertionError):
    pass


def verify(result: object) -> None:
    """The result of any stage of the pipeline. Text and bytes have nothing to check."""
    match result:
        case list(parts) | Module(functions=parts):
            for part in parts:
                verify(part)
        case Function():
            _function(result)
        case Program():
            _steps(result.setup, result.symbols, result.weights, ())
            _steps(result.steps, result.symbols, result.inputs + result.prepared, result.outputs)
            _require(
                len(set(result.inputs + result.outputs)) == len(result.inputs + result.outputs),
                "a buffer is passed twice",
            )
        case Plan(program=program, homes=homes, prepare=prepare, run=run):
            verify(program)
            for phase in (prepare, run):
                for buffer in (buffer for step in phase.steps for buffer in step.inputs + step.outputs):
                    _require((buffer in homes) != (buffer in phase.offsets), f"{buffer.name} needs exactly one place")


def _function(function: Function) -> None:
    steps = [step for operation in function.operations for step in operation.body]
    _steps(steps, function.symbols, function.inputs, function.result.buffers)
    for operation in function.operations:
        own = {*operation.operands, *(output for step in operation.body for output in step.outputs)}
        _require(
            all(own.issuperset(step.inputs) for step in operation.body), f"{operation.op} reads more than its operands"
        )
    for buffer, placement in function.placements.items():
        _require(all(dim is None or dim < len(buffer.shape) for dim in placement.dims), f"{buffer.name} is misplaced")


def _steps(
    steps: Sequence[Step], symbols: Sequence[Symbol], inputs: Iterable[Buffer], outputs: Iterable[Buffer]
) -> None:
    written = {buffer.name: buffer for buffer in inputs}
    variables = {*symbols, DEVICE, THREADS}
    for step in steps:
        _require(step.free <= variables, f"{step.origins[-1]} mentions {set(step.free - variables)}")
        for buffer in step.inputs:
            _require(written.get(buffer.name) is buffer, f"{buffer.name} is read before it is written")
        for buffer in step.outputs:
            _require(buffer.name not in written, f"{buffer.name} is written twice")
            written[buffer.name] = buffer
        if isinstance(step, Stage):
            _stage(step)
    for buffer in outputs:
        _require(written.get(buffer.name) is buffer, f"{buffer.name} is never written")


def _stage(stage: Stage) -> None:
    for output, value in zip(stage.outputs, stage.values, strict=True):
        _require(output.dtype is value.dtype, f"{output.name} is {output.dtype}, but its value is {value.dtype}")
        _require(output.size == volume(stage.axes), f"{output.name} does not have an element for each point")
    for load in stage.loads:
        _require(len(load.indices) == len(load.buffer.shape), f"{load} has the wrong number of indices")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidIR(message)
