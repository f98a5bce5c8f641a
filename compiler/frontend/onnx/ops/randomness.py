"""Ops that draw numbers. A compiled function keeps no state, so what it draws depends only on the node and its seed."""

import hashlib

from onnx import TensorProto

from compiler.errors import UserError
from compiler.frontend.onnx.dtypes import dtype_of
from compiler.frontend.onnx.node import Node
from compiler.frontend.onnx.registry import converts
from compiler.ir.dtypes import DType
from compiler.ir.scalar import FALSE, TRUE, checked, equal
from compiler.ir.shapes import Shape
from compiler.ops.creation import ones_like
from compiler.ops.elementwise import astype
from compiler.ops.noise import standard_normal
from compiler.ops.operands import float_dtype
from compiler.ops.tensor import Tensor, pointwise


@converts("Dropout")
def _dropout(
    node: Node, x: Tensor, ratio: Tensor | float | None = None, training_mode: Tensor | None = None, *, seed: int = 0
) -> tuple[Tensor, ...]:
    """Not in training mode, unless the ratio is 0."""
    is_inert = TRUE if training_mode is None else ~node.element(training_mode, "training_mode")
    if isinstance(ratio, Tensor):
        is_inert |= equal(node.element(ratio, "the ratio"), 0)
    message, is_inert = "dropping elements at random is not supported", node.fold(is_inert)
    if is_inert is FALSE:
        raise UserError(message, "export the model in inference mode")
    kept = x, ones_like(x, DType.BOOL)
    if is_inert is TRUE:
        return kept
    return tuple(
        pointwise(lambda value: checked(value, is_inert, f"{node.location}: {message}"), each) for each in kept
    )


def _normal(node: Node, shape: Shape, dtype: DType, mean: float, scale: float, seed: float | None) -> Tensor:
    node.warn("every call draws the same numbers", "for fresh ones, export the model with the noise as an input")
    source = next(node.tracer.random_streams) if seed is None else seed.hex()
    key = int.from_bytes(hashlib.sha256(str(source).encode()).digest()[:8], "little")
    drawn = astype(pointwise(lambda value: value * scale + mean, standard_normal(shape, key)), dtype)
    float_dtype(drawn)
    return drawn


@converts("RandomNormal")
def _random_normal(
    node: Node,
    *,
    shape: tuple[int, ...],
    dtype: int = TensorProto.FLOAT,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Tensor:
    """Every call draws the same numbers."""
    return _normal(node, shape, dtype_of(dtype), mean, scale, seed)


@converts("RandomNormalLike")
def _random_normal_like(
    node: Node, x: Tensor, *, dtype: int | None = None, mean: float = 0.0, scale: float = 1.0, seed: float | None = None
) -> Tensor:
    """Every call draws the same numbers."""
    return _normal(node, x.shape, x.dtype if dtype is None else dtype_of(dtype), mean, scale, seed)
