"""Writes `model.h`: the runtime's interface, and a typed wrapper around each function's table of buffers."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from api_schemas.manifest import POSITION, BufferInfo, FunctionInfo, Size, ValueInfo
from api_schemas.mesh import Mesh
from compiler.codegen.manifest import identifiers
from compiler.ir.dtypes import DType

_C_TYPES = {"bool": "uint8_t", "float16": "uint16_t", "bfloat16": "uint16_t", "float32": "float", "float64": "double"}

_OPENING = """\
/* The C interface of a Shardforge artifact for {target}. Link with model.so.
 *
 * Tensors are dense and row-major; half types are passed as their bits. Results must not overlap anything else.
 * The caller answers for the sizes: each buffer must hold the shape that its comment gives.
 * A function on a mesh takes an array of `buffers`, one for each rank, that point at the rank's own shards. */
#ifndef SHARDFORGE_MODEL_H
#define SHARDFORGE_MODEL_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Threads and working memory. A context serves one call at a time; make one for each thread that calls. */
typedef struct shardforge_context shardforge_context;

/* The threads are shared among the ranks, each of which gets at least one. Returns NULL without memory. */
shardforge_context *shardforge_create(int threads);
/* Stops the threads and frees the memory. */
void shardforge_destroy(shardforge_context *context);
/* Why the last call failed, or NULL. Every call returns 0 unless it failed. */
const char *shardforge_error(const shardforge_context *context);
"""

_CLOSING = """
#ifdef __cplusplus
}
#endif

#endif
"""

# Names that a field cannot have: the keywords of C and C++, and what compilers and their headers define as macros.
_RESERVED = (
    "alignas alignof and and_eq asm auto bitand bitor bool break case catch char class compl concept const const_cast "
    "consteval constexpr constinit continue decltype default delete do double dynamic_cast else enum errno explicit "
    "export extern false float for friend goto if inline int int8_t int16_t int32_t int64_t linux long mutable "
    "namespace new noexcept not not_eq nullptr NULL operator or or_eq private protected public register "
    "reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast stderr stdin stdout "
    "struct switch template this thread_local throw true try typedef typeid typename typeof uint8_t uint16_t uint32_t "
    "uint64_t union unix unsigned using virtual void volatile wchar_t while xor xor_eq"
).split()


@dataclass(frozen=True)
class _Slot:
    value: ValueInfo | BufferInfo
    role: str
    is_written: bool = False


def write_header(
    target: str, functions: Mapping[str, FunctionInfo], meshes: Sequence[Mesh], constant_offsets: Mapping[str, int]
) -> str:
    """`functions` are keyed by their identifiers. `constant_offsets` are in bytes, into `weights.safetensors`."""
    lines = [_OPENING.format(target=target)]
    for identifier, info in functions.items():
        lines += _function(
            f"shardforge_{identifier}", info, None if info.mesh is None else meshes[info.mesh], constant_offsets
        )
    return "\n".join(lines) + _CLOSING


def _function(prefix: str, info: FunctionInfo, mesh: Mesh | None, constant_offsets: Mapping[str, int]) -> Iterator[str]:
    native = info.native
    slots = [
        *(_Slot(value, "weight" if value.weight else "input") for value in _buffers(info.params)),
        *(
            _Slot(value, f"constant, at byte {constant_offsets[value.name]} of weights.safetensors")
            for value in native.constants
        ),
        *(
            _Slot(value, "written by prepare, read by run; fastest at a multiple of 64 bytes", True)
            for value in native.prepared
        ),
        *(_Slot(value, "result", True) for value in _buffers(info.results)),
    ]
    symbols = dict(zip(native.symbols, identifiers(native.symbols, _RESERVED), strict=True))
    devices = mesh.device_ids if mesh else (0,)

    yield f"enum {{ {prefix}_ranks = {len(devices)} }};"
    if mesh:
        yield f"/* {POSITION} is, rank by rank: {', '.join(str(devices.index(device)) for device in sorted(devices))}. */"
    yield "\ntypedef struct {"
    yield from (f"  int64_t {name};" for name in symbols.values() or ["unused"])
    yield f"}} {prefix}_sizes;\n\ntypedef struct {{"
    for slot, name in zip(slots, identifiers([slot.value.name for slot in slots], _RESERVED), strict=True):
        dtype = DType(slot.value.dtype or "")
        pointer = f"{'' if slot.is_written else 'const '}{_C_TYPES.get(dtype, f'{dtype}_t')} *{name}"
        yield f"  {pointer}; /* {_extent(slot.value, symbols)}: {slot.role} */"
    yield from [] if slots else ["  void *unused;"]
    yield f"}} {prefix}_buffers;\n"

    parameters = f"shardforge_context *context, const {prefix}_sizes *sizes,\n    const {prefix}_buffers *buffers"
    for phase, entry, comment in (
        (
            "prepare",
            native.prepare,
            "Does the work on weights and constants. Call it before run, and again if they change.",
        ),
        ("run", native.run, "Computes the results."),
    ):
        if entry:
            yield f"int {entry}(shardforge_context *context, const void *sizes, const void *buffers);"
        yield f"/* {comment} */\nstatic inline int {prefix}_{phase}({parameters}) {{"
        yield (
            f"  return {entry}(context, sizes, buffers);"
            if entry
            else "  return (void)context, (void)sizes, (void)buffers, 0;"
        )
        yield "}\n"


def _buffers(values: Sequence[ValueInfo]) -> list[ValueInfo]:
    return [leaf for value in values for leaf in value.leaves() if leaf.kind != "shape"]


def _extent(value: ValueInfo | BufferInfo, symbols: Mapping[str, str]) -> str:
    def text(shape: Sequence[Size] | None) -> str:
        return f"[{', '.join(re.sub(r'[^ (),*/%+-]+', lambda name: symbols.get(name[0], name[0]), str(size)) for size in shape or ())}]"

    if isinstance(value, ValueInfo) and value.shard:
        return f"{text(value.shard.shape)} from {text(value.shard.offset)} of {text(value.shape)}"
    return text(value.shape)
