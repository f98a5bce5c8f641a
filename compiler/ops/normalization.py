"""Softmax and the norms. Half types are computed in float32 and rounded once."""

from collections.abc import Sequence

from compiler.errors import UserError
from compiler.ir.arithmetic import exp, rsqrt
from compiler.ir.scalar import apply, at_most, cast, same, widen
from compiler.ir.shapes import shape_text
from compiler.ops.elementwise import astype
from compiler.ops.layout import identity, reshape_exactly
from compiler.ops.operands import dimension, dimensions, float_dtype, same_shape
from compiler.ops.registry import op
from compiler.ops.statistics import centred, mean_square, reduce
from compiler.ops.tensor import Tensor, compute, pointwise, require


def _below_peak(x: Tensor, axis: int) -> Tensor:
    return pointwise(lambda value, peak: widen(value) - peak, x, reduce("max", x, (axis,), keepdims=True))


@op("nn.softmax")
def softmax(data: Tensor, axis: int = -1) -> Tensor:
    dtype = float_dtype(data)
    raised = pointwise(exp, _below_peak(data, axis))
    mass = reduce("sum", raised, (axis,), keepdims=True)
    return astype(pointwise(lambda value, total: value * (1 / total), raised, mass), dtype)


@op("nn.log_softmax")
def log_softmax(data: Tensor, axis: int = -1) -> Tensor:
    dtype = float_dtype(data)
    shifted = _below_peak(data, axis)
    mass = reduce("sum", pointwise(exp, shifted), (axis,), keepdims=True)
    return astype(pointwise(lambda value, total: value - apply("log", total), shifted, mass), dtype)


def along(name: str, parameter: Tensor, data: Tensor, dims: Sequence[int]) -> Tensor:
    """A parameter with one dimension for each of `dims`, laid along those of `data`, in the type to compute in."""
    expected = tuple(data.shape[dim] for dim in dims)
    message = f"{name} must have shape {shape_text(expected)}, not {shape_text(parameter.shape)}"
    hint = f"it holds a value for each position along the axes {list(dims)} of {shape_text(data.shape)}"
    checks = same_shape(parameter.shape, expected, message, hint)
    float_dtype(parameter)
    return compute(
        [size if dim in dims else 1 for dim, size in enumerate(data.shape)],
        lambda i: cast(parameter[tuple(i[dim] for dim in dims)], data.dtype.wide),
        checks,
    )


def unit_power(x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
    """`x` over the root of its mean square."""
    return pointwise(lambda value, power: widen(value) * rsqrt(power + epsilon), x, mean_square(x, axes, keepdims=True))


def affine(unit: Tensor, data: Tensor, dims: Sequence[int], gamma: Tensor | None, beta: Tensor | None) -> Tensor:
    """The last step of a norm: scale, shift, and round to the type of `data`."""
    if gamma is not None:
        unit = pointwise(lambda value, gain: value * gain, unit, along("the scale", gamma, data, dims))
    if beta is not None:
        unit = pointwise(lambda value, offset: value + offset, unit, along("the offset", beta, data, dims))
    return astype(unit, data.dtype)


@op("nn.layer_norm")
def layer_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    axes: tuple[int, ...],
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    float_dtype(data)
    dims = dimensions(axes, len(data.shape))
    unit = unit_power(centred(data, dims), dims, epsilon)
    return affine(unit, data, dims, gamma if scale else None, beta if center else None)


@op("nn.rms_norm")
def rms_norm(data: Tensor, weight: Tensor, axes: tuple[int, ...] = (-1,), epsilon: float = 1e-5) -> Tensor:
    float_dtype(data)
    dims = dimensions(axes, len(data.shape))
    return affine(unit_power(data, dims, epsilon), data, dims, weight, None)


def _channel_and_others(data: Tensor, channel_axis: int, axes: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    float_dtype(data)
    channel, dims = dimension(channel_axis, len(data.shape)), dimensions(axes, len(data.shape))
    if channel in dims:
        raise UserError(f"the channel axis {channel_axis} is among the axes {list(axes)}", "list only the spatial axes")
    return channel, dims


@op("nn.group_norm")
def group_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    num_groups: int,
    channel_axis: int,
    axes: tuple[int, ...],
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    """Over `axes` and the channels of each group."""
    channel, dims = _channel_and_others(data, channel_axis, axes)
    channels = data.shape[channel]
    message = f"{channels} channels do not divide into {num_groups} groups"
    checks = require(at_most(1, num_groups) & same(channels % num_groups, 0), message, "num_groups must divide them")
    shape = (*data.shape[:channel], num_groups, channels // num_groups, *data.shape[channel + 1 :])
    grouped = reshape_exactly(identity(data, checks), shape)
    inside = (channel + 1, *(dim + (dim > channel) for dim in dims))
    unit = reshape_exactly(unit_power(centred(grouped, inside), inside, epsilon), data.shape)
    return affine(unit, data, (channel,), gamma if scale else None, beta if center else None)


@op("nn.instance_norm")
def instance_norm(
    data: Tensor,
    gamma: Tensor,
    beta: Tensor,
    channel_axis: int,
    axes: tuple[int, ...],
    epsilon: float = 1e-5,
    center: bool = True,
    scale: bool = True,
) -> Tensor:
    channel, dims = _channel_and_others(data, channel_axis, axes)
    unit = unit_power(centred(data, dims), dims, epsilon)
    return affine(unit, data, (channel,), gamma if scale else None, beta if center else None)
