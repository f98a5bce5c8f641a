"""A vector, or a few, times a matrix."""

import numpy as np
import pytest

from tests.harness import assert_close, build, on_every_target, on_the_cpu_only, random

pytestmark = on_the_cpu_only


@on_every_target
@pytest.mark.parametrize("num_input", [1, None], ids=["packed", "in place"])
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(67, 203), (300, 9), (19, 4200)])
def test_ragged_sizes(depth, columns, is_transposed, num_input, target):
    x, w, bias = random(1, depth), random(depth, columns), random(columns)
    arrays = {"x": x, "w": w.T.copy() if is_transposed else w, "bias": bias}
    body = f"R.nn.relu({'R.linear(x, w)' if is_transposed else 'x @ w'} + bias)"
    compiled = build(body, arrays, num_input, target=target)
    assert compiled.schedules == ["gemv"]
    assert_close(compiled(*arrays.values()), np.maximum(x @ w.astype("f8") + bias, 0), "float32")


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int32"])
@pytest.mark.sampled
def test_every_size_symbolic(dtype, is_transposed):
    types = {"x": (("b", "m", "k"), dtype), "w": (("b", "n", "k") if is_transposed else ("b", "k", "n"), dtype)}
    compiled = build("x @ R.permute_dims(w, [0, 2, 1])" if is_transposed else "x @ w", types)
    for batch, rows, depth, columns in [(1, 1, 0, 5), (3, 1, 1, 1), (2, 4, 37, 131), (1, 5, 37, 131), (1, 2, 9, 4500)]:
        x, w = random(batch, rows, depth, dtype=dtype), random(batch, depth, columns, dtype=dtype)
        got = compiled(x, w.transpose(0, 2, 1).copy() if is_transposed else w)
        assert_close(got, x.astype("f8") @ w.astype("f8"), dtype)


@pytest.mark.parametrize("num_input", [1, None], ids=["packed", "in place"])
@pytest.mark.sampled
def test_few_rows_get_the_sums_of_a_vector_on_any_number_of_threads(num_input):
    x, w = random(4, 700), random(700, 1003)
    vector = build("x @ w", {"x": x[:1], "w": w}, num_input, threads=1)
    want = np.concatenate([vector(row[None], w) for row in x])
    for threads in (1, 2, 3):
        compiled = build("x @ w", {"x": (("n", 700), "float32"), "w": w}, num_input, threads=threads)
        for rows in (1, 2, 4):
            np.testing.assert_array_equal(compiled(x[:rows], w), want[:rows])


def test_the_result_may_be_cut_into_heads():
    x, w, turn = random(1, 50), random(50, 7 * 12), random(12)
    compiled = build("R.reshape(x @ w, (7, 12)) * turn", {"x": x, "w": w, "turn": turn}, num_input=1)
    assert_close(compiled(x, w, turn), (x @ w.astype("f8")).reshape(7, 12) * turn, "float32")
