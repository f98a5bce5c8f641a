import numpy as np

from tests.compiler.ops.tables import agree, on_three_devices
from tests.harness import random


def creations(x, i, s):
    n, m = x.shape
    return {
        "R.zeros((2, x.shape[0]), 'int8')": np.zeros((2, n), "int8"),
        "R.ones(R.shape_of(x), 'bool')": np.ones((n, m), bool),
        "R.full((3,), s, 'float16')": np.full(3, s, "f2"),
        "R.full((), R.const(-7, 'int16'))": np.array(-7, "int16"),
        "R.full_like(x, s)": np.full_like(x, s),
        "R.zeros_like(x, 'float64') + R.ones_like(x, 'float64')": np.ones((n, m)),
        "R.arange(x.shape[1])": np.arange(m),
        "R.arange(3, x.shape[1] * 2, 4, 'int32')": np.arange(3, 2 * m, 4, "int32"),
        "R.arange(x.shape[0], -2, -3, dtype='float32')": np.arange(n, -2, -3, "f4"),
        "R.arange(0.5, -1.2, -0.25)": np.arange(0.5, -1.2, -0.25, "f4"),
        "R.wrap_param(x, 'float16')": x.astype("f2"),
        "R.size(x)": np.array(n * m),
        "R.arange(5, 2)": np.arange(5, 2),
        "R.eye(3)": np.eye(3, dtype="f4"),
        "R.eye(x.shape[0], x.shape[1], -1, 'int32')": np.eye(n, m, -1, "int32"),
        "R.eye_like(x, 2) * x": np.eye(n, m, 2, "f4") * x,
        "R.tril(x)": np.tril(x),
        "R.tril(R.stack([x, x]), -2)": np.tril([x, x], -2),
        "R.triu(x, x.shape[1] - x.shape[0])": np.triu(x, m - n),
        "R.triu(x, s) + R.tril(x, s)": np.triu(x, s) + np.tril(x, s),
        "R.one_hot(i, T.float32(2), T.float32(-1), 5, axis=0)": np.where(np.arange(5)[:, None] == i, 2, -1).astype(
            "f4"
        ),
        "R.one_hot(i, T.int64(1), T.int64(0), 3)": (i[:, None] == np.arange(3)).astype("i8"),
        "R.one_hot(i, 0.1, 0.0, 3)": (i[:, None] == np.arange(3)) * 0.1,
        "R.one_hot(i, T.int8(1), T.int8(0), 3)": (i[:, None] == np.arange(3)).astype("i1"),
        "R.hamming_window(9, False, 0.54, 0.46, 'float32')": np.hamming(9).astype("f4"),
        "R.hamming_window(8, True, 0.5, 0.5, 'float64')": np.hanning(9)[:8],
    }


def arrays(n, m):
    return {"x": random(n, m), "i": random(n + 20, dtype="int32"), "s": np.array(n % 3 - 1)}


def test_creation_for_any_size():
    runs = [arrays(n, m) for n, m in [(5, 37), (1, 1), (0, 3), (19, 2)]]
    agree(creations, *runs, symbolic={"x": ("n", "m"), "i": ("k",)})


def test_a_shard_knows_where_its_diagonal_is():
    agree(creations, arrays(7, 11), mesh=on_three_devices(x=0, i=0))
