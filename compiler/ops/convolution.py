"""Convolutions. Each is one sum of products, so it is scheduled as a matrix product and no padded copy is made.

Here the letter G is the group, and C a channel within its group.
"""

from collections.abc import Callable

from compiler.errors import UserError
from compiler.ir.dtypes import DType
from compiler.ir.scalar import Expr, cast, same
from compiler.ir.shapes import shape_text
from compiler.ops.elementwise import astype
from compiler.ops.layout import reshape_exactly
from compiler.ops.linalg import product_dtypes
from compiler.ops.registry import op
from compiler.ops.tensor import Check, Indices, Tensor, accumulate, require
from compiler.ops.windows import (
    Named,
    Numbers,
    check_layout,
    laid_out,
    named,
    named_sizes,
    padded_load,
    spatial_letters,
    windows,
)


def _convolution_op(rank: int) -> Callable[..., Tensor]:
    space = spatial_letters(rank)

    @op(f"nn.conv{rank}d")
    def convolution(
        data: Tensor,
        weight: Tensor,
        strides: Numbers = (1,) * rank,
        padding: Numbers = (0,) * rank,
        dilation: Numbers = (1,) * rank,
        groups: int = 1,
        data_layout: str = "NC" + space,
        kernel_layout: str = "OI" + space,
        out_layout: str | None = None,
        out_dtype: DType | None = None,
    ) -> Tensor:
        sizes = named_sizes(data, "data_layout", data_layout, "NC" + space)
        kernel = named_sizes(weight, "kernel_layout", kernel_layout, "OI" + space)
        layout = check_layout("out_layout", out_layout or data_layout, "NC" + space)
        dtype, wide = product_dtypes(data, weight, out_dtype)
        sliding = windows(laid_out(space, kernel), strides, padding, dilation)
        checks = _divides(groups, kernel, "O") + require(
            same(sizes["C"], kernel["I"] * groups),
            f"the data has {sizes['C']} channels, but the weight is for {kernel['I'] * groups}",
            f"the weight's shape {shape_text(weight.shape)} is read as {kernel_layout}, with groups={groups}",
        )
        checks += tuple(check for letter in space for check in sliding[letter].must_fit(sizes[letter]))
        result = sizes | {letter: sliding[letter].steps(sizes[letter]) for letter in space} | {"C": kernel["O"]}
        grouped, depth = layout.replace("C", "GC"), data_layout.replace("N", "")
        filters = kernel["O"] // groups

        def term(i: Indices, k: Indices) -> Expr:
            at, tap = named(grouped, i), named(depth, k)
            source = {letter: sliding[letter].position(at[letter], tap[letter]) for letter in space}
            source |= {"N": at["N"], "C": at["G"] * kernel["I"] + tap["C"]}
            gain = weight[laid_out(kernel_layout, tap | {"O": at["G"] * filters + at["C"], "I": tap["C"]})]
            return cast(padded_load(data, laid_out(data_layout, source), 0), wide) * cast(gain, wide)

        shape, over = laid_out(grouped, result | {"G": groups, "C": filters}), kernel | {"C": kernel["I"]}
        sums = accumulate("sum", shape, laid_out(depth, over), term, checks)
        return astype(reshape_exactly(sums, laid_out(layout, result)), dtype)

    return convolution


def _divides(groups: int, kernel: Named, letter: str) -> tuple[Check, ...]:
    if groups < 1:
        raise UserError(f"groups is {groups}", "it must be at least 1")
    message = f"the weight's {kernel[letter]} channels along {letter} do not divide into {groups} groups"
    return require(same(kernel[letter] % groups, 0), message, "check groups and kernel_layout")


conv1d, conv2d, conv3d = map(_convolution_op, (1, 2, 3))
