"""Runs a few lines of PTX on arrays, an element a thread."""

import functools

import numpy as np

from shardforge.simulator import Module
from tests.simulator.running import launch

HEADER = ".version 9.0\n.target sm_80\n.address_size 64\n"


def kernel_of(body, parameters="", declarations=""):
    return Module(f"{HEADER}{declarations}\n.visible .entry test({parameters})\n{{\n{body}\n}}").kernel("test")


@functools.cache
def _elementwise(text, widths):
    """The result is the register d, and the sources are a, b, c and e. Bytes get 16-bit registers."""
    names = "dabce"[: len(widths)]
    lines = [".reg .b32 %i, %j; .reg .b64 %at; .reg .pred p, q;", "mov.u32 %i, %ctaid.x; mov.u32 %j, %tid.x;"]
    lines += ["mad.lo.u32 %i, %i, 32, %j;"]
    for name, width in reversed([*zip(names, widths, strict=True)]):
        lines += [f".reg .b{max(8 * width, 16)} {name}; ld.param.u64 %at, [{name}_array];"]
        lines += [f"mad.wide.u32 %at, %i, {width}, %at; ld.global.b{8 * width} {name}, [%at];"]
    lines += [f"{text};", f"st.global.b{8 * widths[0]} [%at], d;"]
    return kernel_of("\n".join(lines), ", ".join(f".param .u64 {name}_array" for name in names))


def evaluate(text, dtype, *sources):
    count = len(sources[0])
    padded = -(-count // 32) * 32
    arrays = [np.zeros(padded, dtype), *(np.resize(source, padded) for source in sources)]
    launch(_elementwise(text, tuple(array.itemsize for array in arrays)), padded // 32, 32, *arrays)
    return arrays[0][:count]
