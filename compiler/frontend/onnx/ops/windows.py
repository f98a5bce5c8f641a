"""Convolutions and pools, over one to three spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from compiler.errors import UserError
from compiler.frontend.onnx.node import Node
from compiler.frontend.onnx.registry import converts
from compiler.ir.index import Index, maximum
from compiler.ir.scalar import widen
from compiler.ir.shapes import Shape, shape_text
from compiler.ops.convolution import Layouts, convolve
from compiler.ops.elementwise import astype
from compiler.ops.layout import along
from compiler.ops.operands import same_shape
from compiler.ops.pooling import Pooling
from compiler.ops.statistics import mean, reduce
from compiler.ops.tensor import Tensor, pointwise
from compiler.ops.windows import Numbers, Window, Windows, spatial_letters, windows

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


def _space(x: Tensor) -> str:
    if not 3 <= len(x.shape) <= 5:
        hint = "it needs a batch axis, a channel axis, and one to three spatial axes"
        raise UserError(f"the shape {shape_text(x.shape)} is not supported", hint)
    return spatial_letters(len(x.shape) - 2)


def _stated_windows(
    x: Tensor, taps: Sequence[Index], auto_pad: AutoPad, pads: Numbers, strides: Numbers, dilations: Numbers
) -> Windows:
    """An attribute that is left out is empty."""
    rank = len(_space(x))
    if len(taps) != rank:
        raise UserError(f"a kernel of shape {shape_text(taps)} does not fit {shape_text(x.shape)}")
    for name, values, count in (("pads", pads, 2 * rank), ("strides", strides, rank), ("dilations", dilations, rank)):
        if len(values) not in (0, count):
            raise UserError(f"{name} has {len(values)} values", f"{rank} spatial axes need {count}")
    if auto_pad != "NOTSET" and any(pads):
        raise UserError(f"it has both pads and auto_pad {auto_pad}", "give one of them")
    return windows(taps, strides or (1,), pads or (0,), dilations or (1,))


def _padded_by(window: Window, total: Index, auto_pad: AutoPad) -> Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return replace(window, before=before, after=total - before)


def sliding_windows(
    x: Tensor, taps: Sequence[Index], auto_pad: AutoPad, pads: Numbers, strides: Numbers, dilations: Numbers
) -> Windows:
    sliding = _stated_windows(x, taps, auto_pad, pads, strides, dilations)
    if auto_pad.startswith("SAME"):
        for (letter, window), size in zip(sliding.items(), x.shape[2:], strict=True):
            last_start_to_end = (size - 1) % window.stride + 1
            sliding[letter] = _padded_by(window, maximum(window.span - last_start_to_end, 0), auto_pad)
    return sliding


def _kernel(node: Node, weight: Tensor, stated: Numbers) -> Shape:
    taps = weight.shape[2:]
    message = f"kernel_shape is {list(stated)}, but the weight has the shape {shape_text(weight.shape)}"
    for check in same_shape(taps, stated or taps, message, "they must agree"):
        node.require(check.condition, check.message)
    return stated or taps


def _with_bias(sums: Tensor, bias: Tensor | None) -> Tensor:
    if bias is None:
        return sums
    return pointwise(lambda total, offset: total + widen(offset), sums, along("the bias", bias, sums, (1,)))


@converts("Conv")
def conv(
    node: Node,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Numbers = (),
    group: int = 1,
    kernel_shape: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Tensor:
    """One to three spatial axes."""
    space = _space(x)
    sliding = sliding_windows(x, _kernel(node, weight, kernel_shape), auto_pad, pads, strides, dilations)
    sums = convolve(x, weight, sliding, group, Layouts("NC" + space, "OI" + space, "NC" + space), x.dtype.wide)
    return astype(_with_bias(sums, bias), x.dtype)


def _pooling(
    x: Tensor, taps: Numbers, auto_pad: AutoPad, pads: Numbers, strides: Numbers, dilations: Numbers, ceil_mode: int
) -> Pooling:
    """With `auto_pad`, the formulas for the result's size give the same in either `ceil_mode`."""
    sliding, layout = sliding_windows(x, taps, auto_pad, pads, strides, dilations), "NC" + _space(x)
    return Pooling(sliding, bool(ceil_mode) and auto_pad == "NOTSET", layout, layout)


@converts("MaxPool")
def _max_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = (),
    pads: Numbers = (),
    storage_order: Literal[0, 1] = 0,
    strides: Numbers = (),
) -> Tensor:
    """One to three spatial axes."""
    return _pooling(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode).maxima(x)


@converts("AveragePool")
def _average_pool(
    node: Node,
    x: Tensor,
    *,
    kernel_shape: Numbers,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = (),
    pads: Numbers = (),
    strides: Numbers = (),
) -> Tensor:
    """One to three spatial axes."""
    return _pooling(x, kernel_shape, auto_pad, pads, strides, dilations, ceil_mode).means(x, bool(count_include_pad))


def spatial_axes(x: Tensor) -> tuple[int, ...]:
    if len(x.shape) < 2:
        raise UserError(f"the shape {shape_text(x.shape)} has no channels", "it needs a batch axis and a channel axis")
    return tuple(range(2, len(x.shape)))


@converts("GlobalAveragePool")
def _global_average_pool(node: Node, x: Tensor) -> Tensor:
    return mean(x, spatial_axes(x), keepdims=True)


@converts("GlobalMaxPool")
def _global_max_pool(node: Node, x: Tensor) -> Tensor:
    return astype(reduce("max", x, spatial_axes(x), keepdims=True), x.dtype)
