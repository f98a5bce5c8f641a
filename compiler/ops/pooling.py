"""Maxima and means over windows."""

import dataclasses
from collections.abc import Callable

from compiler.ir.index import Index, ceil_div, maximum, minimum, product
from compiler.ir.scalar import Expr, below, cast, index_value, select, widen
from compiler.ops.elementwise import astype
from compiler.ops.layout import permute_dims
from compiler.ops.operands import number_dtype
from compiler.ops.registry import op
from compiler.ops.statistics import addends
from compiler.ops.tensor import Indices, Tensor, accumulate, compute
from compiler.ops.windows import (
    Numbers,
    Window,
    check_layout,
    laid_out,
    named,
    named_sizes,
    padded_load,
    per_axis,
    spatial_letters,
    windows,
)


def _pool_op(kind: str, rank: int) -> Callable[..., Tensor]:
    space = spatial_letters(rank)

    @op(f"nn.{kind}_pool{rank}d")
    def pool(
        data: Tensor,
        pool_size: Numbers = (1,) * rank,
        strides: Numbers = (1,) * rank,
        padding: Numbers = (0,) * rank,
        dilation: Numbers = (1,) * rank,
        ceil_mode: bool = False,
        count_include_pad: bool = kind == "avg" and rank != 2,
        layout: str = "NC" + space,
        out_layout: str | None = None,
    ) -> Tensor:
        dtype = number_dtype(data)
        sizes = named_sizes(data, "layout", layout, "NC" + space)
        order = check_layout("out_layout", out_layout or layout, "NC" + space)
        taps = per_axis("pool_size", pool_size, rank, least=1)
        sliding = windows(taps, strides, padding, dilation)
        reaching = {letter: _overhanging(window) if ceil_mode else window for letter, window in sliding.items()}
        checks = [check for letter in space for check in reaching[letter].must_fit(sizes[letter])]
        shape = laid_out(order, sizes | {letter: reaching[letter].steps(sizes[letter]) for letter in space})

        def element(x: Tensor, i: Indices, k: Indices, outside: float) -> Expr:
            at, tap = named(order, i), named(space, k)
            source = at | {letter: sliding[letter].position(at[letter], tap[letter]) for letter in space}
            return widen(padded_load(x, laid_out(layout, source), outside))

        def count(i: Indices) -> Index:
            at = named(order, i)
            return product(_taps_inside(sliding[each], at[each], sizes[each], count_include_pad) for each in space)

        if kind == "max":
            return astype(accumulate("max", shape, taps, lambda i, k: element(data, i, k, dtype.lowest), checks), dtype)
        sums = accumulate("sum", shape, taps, lambda i, k: element(addends(data), i, k, 0), checks)
        return astype(_means(sums, count), dtype)

    return pool


def _overhanging(window: Window) -> Window:
    """With the padding that lets a last, partial window count, unless that would start in the padding."""
    assert isinstance(window.span, int)
    after = max(window.after - 1, min(window.after + window.stride - 1, window.span - 1))
    return dataclasses.replace(window, after=after)


def _taps_inside(window: Window, step: Index, size: Index, with_padding: bool) -> Index:
    low, high = (-window.before, size + window.after) if with_padding else (0, size)
    first, stop = (ceil_div(end - window.position(step, 0), window.dilation) for end in (low, high))
    return minimum(stop, window.taps) - maximum(first, 0)


def _means(sums: Tensor, count: Callable[[Indices], Index]) -> Tensor:
    """A window that holds nothing gives 0."""
    return compute(sums.shape, lambda i: sums[i] / cast(index_value(maximum(count(i), 1)), sums.dtype))


def _adaptive_op(rank: int) -> Callable[..., Tensor]:
    space = spatial_letters(rank)

    @op(f"nn.adaptive_avg_pool{rank}d")
    def pool(
        data: Tensor, output_size: Numbers | None = None, layout: str = "NC" + space, out_layout: str | None = None
    ) -> Tensor:
        dtype = number_dtype(data)
        sizes = named_sizes(data, "layout", layout, "NC" + space)
        order = check_layout("out_layout", out_layout or layout, "NC" + space)
        if output_size is None:
            return permute_dims(data, tuple(map(layout.index, order)))
        bins = sizes | named(space, per_axis("output_size", output_size, rank, least=1))

        def element(i: Indices, k: Indices) -> Expr:
            source = named(order, i)
            spans = [_bin(source[letter], bins[letter], sizes[letter]) for letter in space]
            source |= named(space, [start + tap for (start, _), tap in zip(spans, k, strict=True)])
            value = widen(addends(data)[laid_out(layout, source)])
            for (_, length), tap in zip(spans, k, strict=True):
                value = select(below(tap, length), value, 0)
            return value

        def count(i: Indices) -> Index:
            return product(_bin(named(order, i)[letter], bins[letter], sizes[letter])[1] for letter in space)

        widest = [_widest_bin(bins[letter], sizes[letter]) for letter in space]
        return astype(_means(accumulate("sum", laid_out(order, bins), widest, element), count), dtype)

    return pool


def _bin(number: Index, bins: Index, size: Index) -> tuple[Index, Index]:
    """Where one of the bins that cover an axis starts, and its length. Neighbours may share an element."""
    if size % bins == 0:
        return number * (size // bins), size // bins
    start = number * size // bins
    return start, ceil_div((number + 1) * size, bins) - start


def _widest_bin(bins: Index, size: Index) -> Index:
    return size // bins if size % bins == 0 else size // bins + 2


max_pool1d, max_pool2d, max_pool3d = (_pool_op("max", rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = (_pool_op("avg", rank) for rank in (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_op, (1, 2, 3))
