"""The launches that an sm_80 GPU refuses."""

import math

from shardforge.simulator.errors import Dimensions
from shardforge.simulator.module import Kernel

_GRID = (2**31 - 1, 65535, 65535)
_BLOCK = (1024, 1024, 64)
_THREADS = 1024
_STATIC_SHARED = 48 << 10
_SHARED = 163 << 10


def refusal(kernel: Kernel, grid: Dimensions, block: Dimensions, shared_bytes: int) -> str | None:
    for name, extents, limits in (("grid", grid, _GRID), ("block", block, _BLOCK)):
        if not all(1 <= extent <= limit for extent, limit in zip(extents, limits, strict=True)):
            return f"the {name} is {extents}, and must be from (1, 1, 1) to {limits}"
    threads = math.prod(block)
    if threads > _THREADS:
        return f"the block has {threads} threads, and may have {_THREADS}"
    if (most := kernel.directives.get("maxntid")) and threads > math.prod(most):
        return f"the block has {threads} threads, and the kernel's .maxntid allows {math.prod(most)}"
    if (required := kernel.directives.get("reqntid")) and block != (*required, 1, 1)[:3]:
        return f"the block is {block}, and the kernel's .reqntid requires {required}"
    static = kernel.shared.declared_size
    if static > _STATIC_SHARED:
        return f"the kernel declares {static} bytes of shared memory, and may declare {_STATIC_SHARED}"
    if not 0 <= shared_bytes <= _SHARED - static:
        return f"the launch asks for {shared_bytes} bytes of shared memory, and may have {_SHARED - static}"
    return None
