"""Pseudo-random numbers. Each is a hash of a key and of its own position, so any thread or device can compute it."""

import math

from compiler.ir.dtypes import DType
from compiler.ir.scalar import Expr, apply, cast, index_value
from compiler.ir.shapes import Shape, flatten
from compiler.ops.tensor import Indices, Tensor, compute


def _hashed(counter: Expr, key: int) -> Expr:
    """SplitMix64."""
    bits = cast(counter, DType.UINT64) * 0x9E3779B97F4A7C15 + key
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    return bits ^ bits >> 31


def standard_normal(shape: Shape, key: int) -> Tensor:
    """In float64, by Box and Muller's transform of the two halves of a hash."""

    def element(i: Indices) -> Expr:
        bits = _hashed(index_value(flatten(i, shape)), key)
        first, second = ((cast(half, DType.FLOAT64) + 0.5) * 2.0**-32 for half in (bits >> 32, bits & 2**32 - 1))
        return apply("sqrt", -2 * apply("log", first)) * apply("cos", math.tau * second)

    return compute(shape, element)
