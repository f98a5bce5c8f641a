"""Random programs for Hypothesis, each line paired with what NumPy computes for it."""

from dataclasses import dataclass, field

import numpy as np
from hypothesis import strategies as st

from tests.harness import function_text, random

SYMBOLS = ("n", "m")
SIZES = st.sampled_from([2, 3, 5, 1, 17, 16, 6, 37, "n", "m", "n", 0])


@dataclass
class Value:
    name: str
    shape: tuple
    array: np.ndarray

    @property
    def dtype(self):
        return self.array.dtype.name


@dataclass
class Program:
    """Values stay near 1, and no op has a jump, so that a tolerance means the same for every program."""

    draw: object
    symbols: dict
    params: list = field(default_factory=list)
    values: list = field(default_factory=list)
    lines: list = field(default_factory=list)

    def concrete(self, shape):
        return tuple(eval(size, dict(self.symbols)) if isinstance(size, str) else size for size in shape)

    def param(self, shape, dtype):
        array = random(*self.concrete(shape), dtype=dtype, seed=len(self.params))
        self.params.append(Value(f"p{len(self.params)}", tuple(shape), array))
        return self.params[-1]

    def add(self, text, shape, array, dtype):
        self.values.append(Value(f"v{len(self.values)}", tuple(shape), np.asarray(array).astype(dtype)))
        assert self.values[-1].array.shape == self.concrete(shape)
        self.lines.append(f"{self.values[-1].name} = {text}")

    def like(self, x):
        """An earlier value of the same type, or a new parameter that broadcasts to it."""
        twins = [each for each in self.params + self.values if (each.shape, each.dtype) == (x.shape, x.dtype)]
        if self.draw(st.booleans()) or not can_be_a_parameter(x.shape):
            return self.draw(st.sampled_from(twins))
        kept = x.shape[self.draw(st.integers(0, len(x.shape))) :]
        return self.param([self.draw(st.sampled_from([size, 1])) for size in kept], x.dtype)

    def axis(self, x):
        return self.draw(st.integers(0, len(x.shape) - 1))

    def text(self, results, num_input=None):
        declarations = [f"{symbol} = T.int64()" for symbol in SYMBOLS]
        body = "\n".join([*declarations, *self.lines, f"return ({''.join(f'{each.name}, ' for each in results)})"])
        return function_text(body, {each.name: (each.shape, each.dtype) for each in self.params}, num_input)


def can_be_a_parameter(shape):
    return all(isinstance(size, int) or size in SYMBOLS for size in shape)


def spelled(shape):
    return f"R.shape([{', '.join(map(str, shape))}])"


def wide(x):
    return x.array.astype("f8")


def unary(program, x):
    name, function = program.draw(
        st.sampled_from(
            [("tanh", np.tanh), ("negative", np.negative), ("nn.relu", lambda a: np.maximum(a, 0)), ("sin", np.sin)]
        )
    )
    program.add(f"R.{name}({x.name})", x.shape, function(wide(x)), x.dtype)


def binary(program, x):
    name, y = program.draw(st.sampled_from(["add", "subtract", "multiply", "maximum"])), program.like(x)
    program.add(f"R.{name}({x.name}, {y.name})", x.shape, getattr(np, name)(wide(x), wide(y)), x.dtype)


def convert(program, x):
    dtype = program.draw(st.sampled_from(["float16", "float32", "float64"]))
    program.add(f'R.astype({x.name}, "{dtype}")', x.shape, x.array, dtype)


def permute(program, x):
    order = program.draw(st.permutations(range(len(x.shape))))
    program.add(
        f"R.permute_dims({x.name}, {order})", [x.shape[dim] for dim in order], x.array.transpose(order), x.dtype
    )


def reshape(program, x):
    dim, shape = program.axis(x), list(x.shape)
    if 0 in shape:
        return
    if shape[dim] in (6, 16) and len(shape) < 4:
        shape[dim : dim + 1] = program.draw(st.permutations([2, shape[dim] // 2]))
    elif len(pair := shape[dim : dim + 2]) == 2:
        merged = f"({pair[0]}) * ({pair[1]})"
        shape[dim : dim + 2] = [merged if any(isinstance(size, str) for size in pair) else pair[0] * pair[1]]
    program.add(f"R.reshape({x.name}, {spelled(shape)})", shape, x.array.reshape(program.concrete(shape)), x.dtype)


def reduce(program, x):
    dim, keep = program.axis(x), program.draw(st.booleans())
    name = program.draw(st.sampled_from(["mean", "max", "variance"])) if x.array.shape[dim] else "sum"
    shape = x.shape[:dim] + (1,) * keep + x.shape[dim + 1 :]
    result = getattr(np, name.removesuffix("iance"))(wide(x), dim, keepdims=keep)
    program.add(f"R.{name}({x.name}, {dim}, {keep})", shape, result, x.dtype)
    if keep and program.draw(st.booleans()):
        reduced = program.values[-1]
        program.add(f"{x.name} - {reduced.name}", x.shape, wide(x) - wide(reduced), x.dtype)


def softmax(program, x):
    raised = np.exp(wide(x) - wide(x).max(dim := program.axis(x), keepdims=True, initial=-np.inf))
    program.add(f"R.nn.softmax({x.name}, {dim})", x.shape, raised / raised.sum(dim, keepdims=True), x.dtype)


def matmul(program, x):
    if not can_be_a_parameter(x.shape):
        return
    batch = program.draw(st.sampled_from([(), x.shape[:-2]]))
    w = program.param((*batch, x.shape[-1], columns := program.draw(SIZES)), x.dtype)
    w.array /= max(1, x.array.shape[-1]) ** 0.5
    program.add(f"{x.name} @ {w.name}", (*x.shape[:-1], columns), wide(x) @ wide(w), x.dtype)


def resized(shape, dim, size):
    is_symbolic = isinstance(shape[dim], str)
    return (
        *shape[:dim],
        size.format(f"({shape[dim]})") if is_symbolic else eval(size.format(shape[dim])),
        *shape[dim + 1 :],
    )


def concat(program, x):
    dim = program.axis(x)
    y = program.draw(
        st.sampled_from(
            [each for each in program.params + program.values if (each.shape, each.dtype) == (x.shape, x.dtype)]
        )
    )
    program.add(
        f"R.concat([{x.name}, {y.name}], {dim})",
        resized(x.shape, dim, "{} * 2"),
        np.concatenate([x.array, y.array], dim),
        x.dtype,
    )


def cut(program, x):
    if isinstance(x.shape[dim := program.axis(x)], int):
        begin, end = (program.draw(st.integers(-x.shape[dim], x.shape[dim])) for _ in range(2))
        step = program.draw(st.sampled_from([1, 2, -1, 3]))
        begin, end = sorted([begin % (x.shape[dim] or 1), end % (x.shape[dim] or 1)], reverse=step < 0)
        array = x.array[(slice(None),) * dim + (slice(begin, end, step),)]
        shape = resized(x.shape, dim, str(array.shape[dim]))
        program.add(f"R.strided_slice({x.name}, [{dim}], [{begin}], [{end}], [{step}])", shape, array, x.dtype)


def repeat(program, x):
    dim = program.axis(x)
    program.add(f"R.repeat({x.name}, 3, {dim})", resized(x.shape, dim, "{} * 3"), np.repeat(x.array, 3, dim), x.dtype)


def take(program, x):
    if size := x.array.shape[dim := program.axis(x)]:
        ids = program.param((program.draw(SIZES),), program.draw(st.sampled_from(["int32", "int64"])))
        ids.array[...] = ids.array % (2 * size) - size
        shape = (*x.shape[:dim], *ids.shape, *x.shape[dim + 1 :])
        program.add(f"R.take({x.name}, {ids.name}, {dim})", shape, np.take(x.array, ids.array, dim), x.dtype)


def mask(program, x):
    """The condition and the integers come from parameters, as a comparison of computed floats would be a jump."""
    if can_be_a_parameter(x.shape):
        codes = program.param(x.shape[-1:], program.draw(st.sampled_from(["int8", "uint8", "int64", "bool"])))
        text = f'R.where(R.astype({codes.name}, "bool"), {x.name}, R.astype({codes.name}, "{x.dtype}") - {x.name})'
        program.add(text, x.shape, np.where(codes.array, wide(x), -wide(x)), x.dtype)


def scan(program, x):
    if x.array.shape[dim := program.axis(x)] < 20:
        program.add(f"R.cumsum({x.name}, {dim})", x.shape, np.cumsum(wide(x), dim), x.dtype)


def attend(program, x):
    """Two products with a softmax between them, which is attention wherever the sizes allow."""
    for move in (matmul, softmax, matmul):
        move(program, x)
        if not (x := program.values[-1]).shape:
            return


MOVES = [
    matmul,
    binary,
    reduce,
    permute,
    reshape,
    unary,
    softmax,
    convert,
    concat,
    cut,
    repeat,
    take,
    mask,
    scan,
    attend,
]


@st.composite
def programs(draw):
    program = Program(draw, {symbol: draw(st.sampled_from([7, 1, 19, 32, 0])) for symbol in SYMBOLS})
    # The first parameter gives both symbols their values, whichever of them the others use.
    program.param(SYMBOLS, "float32")
    first = program.param(draw(st.lists(SIZES, min_size=1, max_size=3)), draw(st.sampled_from(["float32", "float16"])))
    unary(program, first)
    for _ in range(draw(st.integers(2, 10))):
        if candidates := [each for each in (first, *program.values) if each.shape and each.array.size < 100_000]:
            draw(st.sampled_from(MOVES))(program, draw(st.sampled_from(candidates[::-1][:3])))
    return program
