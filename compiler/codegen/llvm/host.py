"""Prints host plans: the functions that check sizes, launch kernels and call collectives. See runtime/runtime.h."""

from collections.abc import Mapping, Sequence

from api_schemas.manifest import FunctionInfo
from api_schemas.mesh import Mesh
from compiler.codegen.llvm.expressions import ExpressionPrinter
from compiler.codegen.llvm.routines import RoutinePrinter
from compiler.codegen.llvm.writer import I8, I32, I64, POINTER, VOID, FunctionWriter, ModuleWriter, Value, integer
from compiler.ir.dtypes import DType
from compiler.ir.index import product
from compiler.ir.loops import THREADS, Launch
from compiler.ir.node import substitute
from compiler.ir.plan import Phase, Plan
from compiler.ir.scalar import Buffer
from compiler.ir.shapes import DEVICE
from compiler.ir.stages import Collective, Require, Step
from compiler.machine import Machine
from compiler.passes.memory import end_to_end

_STEPS_PER_PART = 32
"""A long plan is printed as many functions, because LLVM's time grows faster than the length of one."""

# In the order of the runtime's `enum sf_reducer` and `enum sf_dtype`.
_REDUCERS = ("sum", "prod", "min", "max")
_DTYPES = tuple(
    map(DType, ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64"))
)


def print_module(
    plans: Sequence[Plan], functions: Mapping[str, FunctionInfo], meshes: Sequence[Mesh], machine: Machine
) -> str:
    routines = RoutinePrinter(ModuleWriter(), machine)
    for plan, info in zip(plans, functions.values(), strict=True):
        prefix, mesh = info.native.prefix, None if info.mesh is None else meshes[info.mesh]
        _print_prepared_bytes(routines, f"{prefix}_prepared_bytes", plan)
        _print_entry(routines, f"{prefix}_prepare", plan, plan.prepare, mesh)
        _print_entry(routines, f"{prefix}_run", plan, plan.run, mesh)
    return routines.module.text()


def _print_entry(routines: RoutinePrinter, name: str, plan: Plan, phase: Phase, mesh: Mesh | None) -> None:
    """The exported function that runs one phase on every rank."""
    module = routines.module
    parts = [
        _Part(routines, f"{name}.{start}", plan, phase).print(phase.steps[start : start + _STEPS_PER_PART])
        for start in range(0, len(phase.steps), _STEPS_PER_PART)
    ]
    shape, devices = (mesh.shape, mesh.device_ids) if mesh else ((1,), (0,))
    ranks = {device: rank for rank, device in enumerate(sorted(devices))}
    description = module.integers([len(devices), len(shape), *shape, *(ranks[device] for device in devices)])
    table = module.constant(f"[{len(parts) + 1} x ptr] [{', '.join([*map(str, parts), 'ptr null'])}]")
    out = FunctionWriter(module, name, I32, [POINTER, POINTER, POINTER])
    out.finish(out.call("sf_call", I32, *out.parameters, integer(plan.slots), description, table), exported=True)


def _print_prepared_bytes(routines: RoutinePrinter, name: str, plan: Plan) -> None:
    """What the first device needs, whose shards are the largest."""
    out = FunctionWriter(routines.module, name, I64, [POINTER])
    printer = _printer_with_sizes(out, routines.machine, plan, out.parameters[0], integer(0))
    out.finish(printer.index(plan.prepared_bytes), exported=True)


def _printer_with_sizes(
    out: FunctionWriter, machine: Machine, plan: Plan, sizes: Value, position: Value
) -> ExpressionPrinter:
    printer = ExpressionPrinter(out, machine)
    printer.bind(DEVICE, position)
    for number, symbol in enumerate(plan.program.symbols):
        printer.bind(symbol, out.load(I64, out.address(sizes, I64, integer(number))))
    return printer


class _Part:
    """One `sf_part`. It returns at the first step that fails."""

    def __init__(self, routines: RoutinePrinter, name: str, plan: Plan, phase: Phase) -> None:
        self._routines, self._phase, self._homes = routines, phase, plan.homes
        self._out = out = FunctionWriter(routines.module, name, VOID, [POINTER, POINTER, POINTER, I64, I64])
        self._rank, sizes, self._buffers, threads, position = out.parameters
        self._printer = _printer_with_sizes(out, routines.machine, plan, sizes, position)
        self._printer.bind(THREADS, threads)
        self._workspace: Value | None = None

    def print(self, steps: Sequence[Step]) -> Value:
        longest = max((len(step.buffers + step.sizes) for step in steps if isinstance(step, Launch)), default=0)
        self._arguments = self._out.stack_slot(I64, longest)
        for step in steps:
            self._printer.start_statement()
            match step:
                case Require():
                    self._require(step)
                case Launch():
                    self._launch(step)
                case Collective():
                    self._collective(step)
        return self._out.finish()

    def _require(self, step: Require) -> None:
        out, location = self._out, step.origins[0].location
        with out.when(self._printer.value(~step.condition)), self._printer.block():
            message = f"line {location.line}: {step.message}" if location else step.message
            out.call("sf_fail", VOID, self._rank, out.module.string(message))
            out.leave()

    def _launch(self, step: Launch) -> None:
        out, printer, kernel = self._out, self._printer, step.kernel
        arguments = [*map(self._pointer, step.buffers), *map(printer.index, step.sizes)]
        for slot, argument in enumerate(arguments):
            out.store(argument, out.address(self._arguments, I64, integer(slot)))
        sizes = dict(zip(kernel.sizes, step.sizes, strict=True))
        tasks, scratch = map(printer.index, substitute((kernel.task.extent, end_to_end(kernel.scratch)[1]), sizes))
        tasks = out.select(printer.value(step.when), tasks, integer(0))
        self._call("sf_launch", self._routines.address(kernel), self._arguments, tasks, scratch)

    def _collective(self, step: Collective) -> None:
        (target,), index = step.outputs, self._printer.index
        group = integer(sum(1 << mesh_axis for mesh_axis in step.mesh_axes))
        pointers = self._pointer(step.source), self._pointer(target)
        if step.kind == "all_reduce":
            dtype = _DTYPES.index(DType.UINT8 if target.dtype is DType.BOOL else target.dtype)
            codes = integer(dtype), integer(_REDUCERS.index(step.reducer))
            self._call("sf_all_reduce", group, *pointers, index(target.size), *codes)
        else:
            rows, index_bytes = (
                product(target.shape[: step.dim]),
                product(target.shape[step.dim + 1 :]) * target.dtype.bytes,
            )
            lengths = step.chunk * index_bytes, target.shape[step.dim] * index_bytes
            self._call("sf_all_gather", group, *pointers, index(rows), *map(index, lengths))

    def _call(self, function: str, *arguments: Value) -> None:
        status = self._out.call(function, I32, self._rank, *arguments)
        with self._out.when(self._out.compare("icmp ne", status, integer(0, I32))):
            self._out.leave()

    def _pointer(self, buffer: Buffer) -> Value:
        out = self._out
        if buffer in self._homes:
            number, offset = self._homes[buffer]
            start = out.load(POINTER, out.address(self._buffers, POINTER, integer(number)))
            return out.address(start, I8, self._printer.index(offset))
        if self._workspace is None:
            # Asked for only now, so that the checks of sizes, which come first, have passed.
            slot = out.stack_slot(POINTER)
            self._call("sf_workspace", self._printer.index(self._phase.workspace_bytes), slot)
            self._workspace = out.load(POINTER, slot)
        return out.address(self._workspace, I8, self._printer.index(self._phase.offsets[buffer]))
