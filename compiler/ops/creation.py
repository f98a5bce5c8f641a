"""Ops that make tensors from sizes and numbers."""

from compiler.ir.dtypes import DType
from compiler.ir.scalar import const
from compiler.ir.shapes import Shape
from compiler.ops.registry import op
from compiler.ops.tensor import Tensor, compute


@op("zeros")
def zeros(shape: Shape, dtype: DType) -> Tensor:
    return compute(shape, lambda _: const(0, dtype))


@op("ones")
def ones(shape: Shape, dtype: DType) -> Tensor:
    return compute(shape, lambda _: const(1, dtype))
