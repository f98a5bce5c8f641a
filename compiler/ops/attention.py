"""Attention. Queries are `(batch, length, heads, depth)`; keys and values may have fewer heads, shared in groups."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from compiler.errors import UserError
from compiler.ir.arithmetic import rsqrt
from compiler.ir.dtypes import DType
from compiler.ir.index import Axis, Index, maximum, minimum
from compiler.ir.reductions import monoid
from compiler.ir.scalar import Expr, as_index, at_most, below, cast, checked, equal, index_value, same, select, widen
from compiler.ir.shapes import shape_text
from compiler.ir.softmax_sum import softmax_sum
from compiler.ops.elementwise import astype
from compiler.ops.layout import broadcast_to, reshape_exactly
from compiler.ops.operands import float_dtype
from compiler.ops.registry import op
from compiler.ops.tensor import Check, Indices, Tensor, compute, require

CausalMask: TypeAlias = Literal["TopLeft", "BottomRight"] | None
Span: TypeAlias = tuple[Index, Index]
"""The first of some rows, and the one after the last."""


@op("nn.attention", "nn.attention_bias")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None = None,
    scale: float | None = None,
    causal_mask: CausalMask = None,
    window_size: int | None = None,
) -> Tensor:
    """`bias` broadcasts to `(batch, heads, queries, keys)`. A query that sees no key gives zeros."""
    checks = _check_shapes(query, key, value)
    if bias is not None:
        float_dtype(bias)
        bias = broadcast_to(bias, (query.shape[0], query.shape[2], query.shape[1], key.shape[1]))

    def visible(row: Index) -> Span:
        return _visible(row, (0, query.shape[1]), (0, key.shape[1]), causal_mask, window_size)

    return _attend(query, key, value, bias, scale, visible, checks)


@op("nn.attention_var_len")
def attention_var_len(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    seqstart_q: Tensor,
    max_seqlen_q: Tensor,
    seqstart_k: Tensor | None = None,
    max_seqlen_k: Tensor | None = None,
    scale: float | None = None,
    causal_mask: CausalMask = None,
    window_size: int | None = None,
) -> Tensor:
    """Sequence `n` is the rows from `seqstart[n]` to `seqstart[n + 1]`, and attends alone. Later rows give zeros."""
    key_starts = seqstart_k or seqstart_q
    checks = _check_shapes(queries, keys, values)
    for starts in (seqstart_q, key_starts):
        if len(starts.shape) != 1 or not starts.dtype.is_integer:
            found = f"{starts.dtype} of shape {shape_text(starts.shape)}"
            raise UserError(f"seqstart must be a vector of integers, not {found}", "it holds each sequence's first row")
    last = seqstart_q.shape[0] - 1
    message = "the two seqstart vectors must have one length, of at least 1"
    checks += require(same(key_starts.shape[0], last + 1) & at_most(0, last), message, "end each with the row count")
    checks += require(same(queries.shape[0], 1), "the batch size must be 1", "lay the sequences end to end")

    def visible(row: Index) -> Span:
        n = Axis("n", last)
        before = monoid("sum", [n], cast(cast(seqstart_q[n + 1], DType.INT64) <= index_value(row), DType.INT64))
        is_valid = _ascends(seqstart_q, queries.shape[1], "q") & _ascends(key_starts, keys.shape[1], "k")
        sequence = as_index(checked(before, is_valid, "seqstart must ascend from 0 to at most the number of rows"))
        following = minimum(sequence + 1, last)
        spans = ((as_index(each[sequence]), as_index(each[following])) for each in (seqstart_q, key_starts))
        return _visible(row, next(spans), next(spans), causal_mask, window_size)

    return _attend(queries, keys, values, None, scale, visible, checks)


def _ascends(starts: Tensor, rows: Index, name: str) -> Expr:
    n = Axis(name, last := starts.shape[0] - 1)
    ends_inside = cast(starts[last], DType.UINT64) <= cast(index_value(rows), DType.UINT64)
    return equal(starts[0], 0) & monoid("all", [n], starts[n] <= starts[n + 1]) & ends_inside


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> tuple[Check, ...]:
    float_dtype(query, key, value)
    shapes = ", ".join(shape_text(each.shape) for each in (query, key, value))
    message = f"the query, key and value do not fit together: {shapes}"
    hint = "they are (b, s, heads, d), (b, s_kv, kv_heads, d) and (b, s_kv, kv_heads, d_v), and kv_heads divides heads"
    if any(len(each.shape) != 4 for each in (query, key, value)) or key.shape[2] == 0:
        raise UserError(message, hint)
    fits = same(query.shape[0], key.shape[0]) & same(query.shape[3], key.shape[3])
    for dim in range(3):
        fits &= same(key.shape[dim], value.shape[dim])
    return require(fits & same(query.shape[2] // key.shape[2] * key.shape[2], query.shape[2]), message, hint)


def _visible(row: Index, queries: Span, keys: Span, causal_mask: CausalMask, window_size: int | None) -> Span:
    """The keys of a sequence that one of its queries sees."""
    if window_size is not None and (causal_mask is None or window_size < 1):
        raise UserError("a window needs a causal mask, and a size of at least 1", 'add causal_mask="BottomRight"')
    if causal_mask is None:
        return keys
    diagonal = keys[0] + row - queries[0]
    if causal_mask == "BottomRight":
        # The diagonal moves right whichever is longer, so that no query is left without a key.
        surplus = (keys[1] - keys[0]) - (queries[1] - queries[0])
        diagonal += maximum(surplus, -surplus)
    first = keys[0] if window_size is None else maximum(keys[0], diagonal + 1 - window_size)
    return first, minimum(keys[1], diagonal + 1)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    scale: float | None,
    visible: Callable[[Index], Span],
    checks: Sequence[Check],
) -> Tensor:
    """The heads that share a key get an axis of their own, so that they are rows of one product with it."""
    (batch, length, heads, depth), (_, keys, key_heads, value_depth) = query.shape, value.shape
    group, wide = heads // key_heads, query.dtype.wide
    j, k = Axis("j", keys), Axis("k", depth)

    def element(i: Indices) -> Expr:
        b, row, key_head, member, column = i
        head = key_head * group + member
        score = monoid("sum", [k], widen(query[b, row, head, k]) * widen(key[b, j, key_head, k]))
        score *= rsqrt(cast(index_value(maximum(depth, 1)), wide)) if scale is None else scale
        if bias is not None:
            score += cast(bias[b, head, row, j], wide)
        first, end = visible(row)
        masked = select(at_most(first, j) & below(j, end), score, -math.inf)
        return select(below(first, end), softmax_sum(j, masked, widen(value[b, j, key_head, column])), 0)

    grouped = compute((batch, length, key_heads, group, value_depth), element, checks)
    return astype(reshape_exactly(grouped, (batch, length, heads, value_depth)), query.dtype)
