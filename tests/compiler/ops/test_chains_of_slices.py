import numpy as np

from tests.harness import build, errors, function_text, random

TYPES = {"x": (("n",), "float32")}


def test_the_size_of_a_slice_of_a_slice_stays_simple():
    compiled = build("x = R.strided_slice(x, [0], [1], [-1])\n" * 30 + "return x", TYPES)
    assert compiled.info.results[0].shape == ["max(0, n - 60)"]
    for x in map(random, (0, 59, 61, 100)):
        np.testing.assert_array_equal(compiled(x), x[30:-30])


def test_a_size_that_doubles_with_each_op_is_refused():
    body = "x = R.concat([R.strided_slice(x, [0], [0], [-1], [2]), R.strided_slice(x, [0], [1], [-2], [3])])\n" * 40
    assert "too complicated" in errors(function_text(body + "return x", TYPES))[0].message
