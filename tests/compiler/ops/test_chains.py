"""Random chains of ops that move elements, which fusion turns into one tangle of guarded indices."""

import random as chance

import numpy as np
import pytest

from tests.compiler.ops.tables import on_three_devices
from tests.harness import build, random


def link(choose):
    """One op on `y`, a tensor of rank 3 and of any size, and its reference."""
    axis, a, b = choose(range(3)), choose(range(-4, 5)), choose(range(-4, 9))
    step, count = choose([-2, -1, 1, 1, 2, 3]), choose([1, 2, 3])
    key = (*[slice(None)] * axis, slice(a, b, step))
    widths = [(count, abs(a)) if dim == axis else (0, 0) for dim in range(3)]
    padded = f"R.nn.pad(y, {np.ravel(widths).tolist()}, pad_value=7)"
    repeats = [count if dim == axis else 1 for dim in range(3)]

    def pad(y):
        return np.pad(y, widths, constant_values=7)

    def pool(y):
        return np.lib.stride_tricks.sliding_window_view(np.pad(y, [(0, 0), (0, 0), (2, 1)]), 3, 2)[:, :, ::2].max(-1)

    return choose(
        [
            (f"R.strided_slice(y, [{axis}], [{a}], [{b}], [{step}])", lambda y: y[key]),
            (f"R.split(y, [{count}], {axis})[1]", lambda y: np.split(y, [count], axis)[1]),
            (f"R.concat([y, -y], {axis})", lambda y: np.concatenate([y, -y], axis)),
            (f"R.repeat(y, {count}, {axis})", lambda y: y.repeat(count, axis)),
            (f"R.tile(y, {repeats})", lambda y: np.tile(y, repeats)),
            (f"R.flip(y, {axis})", lambda y: np.flip(y, axis)),
            (f"R.tril(y, {a})", lambda y: np.tril(y, a)),
            (padded, pad),
            (f"R.take({padded}, i, {axis})", lambda y: pad(y).take([0, -1, 0], axis)),
            (f"R.argmax({padded}, {axis}, keepdims=True)", lambda y: pad(y).argmax(axis, keepdims=True)),
            (f"R.cumsum(y, {axis})", lambda y: y.cumsum(axis)),
            (f"R.sum(y, {axis}, keepdims=True)", lambda y: y.sum(axis, keepdims=True)),
            ("R.nn.max_pool1d(R.nn.pad(y, [0, 0, 0, 0, 2, 1]), 3, 2)", pool),
            ("R.permute_dims(y, [1, 2, 0])", lambda y: y.transpose(1, 2, 0)),
            ("R.expand_dims(R.nn.batch_flatten(y), 1)", lambda y: y.reshape(len(y), 1, y.shape[1] * y.shape[2])),
        ]
    )


def check_chain(seed):
    choose = chance.Random(seed).choice
    lines, references = zip(*(link(choose) for _ in range(5)), strict=True)
    shapes = choose([[(4, 5, 19)], [(2, 5, 19), (2, 0, 3), (2, 1, 1), (2, 7, 0)]])
    mesh = choose([None, None, on_three_devices(x=1), on_three_devices(x=2)])
    body = "".join(f"y = {line}\n" for line in ("x", *lines)) + "return y"
    i = np.array([0, -1, 0])
    compiled = build(body, {"x": (shapes[0] if len(shapes) == 1 else (2, "n", "m"), "int64"), "i": i}, mesh=mesh)
    for shape in shapes:
        want = x = random(*shape, dtype="int64")
        for reference in references:
            want = reference(want)
        np.testing.assert_array_equal(compiled(x, i), want, f"{body}\non {shape} and {mesh}", strict=True)


@pytest.mark.parametrize("seed", range(25))
@pytest.mark.sampled
def test_a_random_chain(seed):
    check_chain(seed)
