import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices
from tests.harness import build, on_cuda_too, on_every_target, random, run

ONE_TO_FIVE = np.arange(1, 6, dtype="f4")


def indices(size, *shape, dtype="int64"):
    low = 0 if dtype.startswith("u") else -size
    return np.random.default_rng([size, *shape]).integers(low, size, shape).astype(dtype)


def gathers(x, i, far, pairs):
    n = x.shape[1]
    outside = ((far < -n) | (far >= n))[:, None]
    return {
        "R.take(x, i, axis=1)": x.take(i, 1),
        "R.take(R.flatten(x), i)": x.take(i),
        "R.take(x, far, axis=1, mode='wrap')": x.take(far, 1, mode="wrap"),
        "R.take(x, far, axis=-1, mode='clip')": x.take(far, -1, mode="clip"),
        "R.take(x, far, axis=1, mode='nan')": np.where(outside, x.dtype.type("nan"), x.take(far, 1, mode="wrap")),
        "R.gather_elements(x, i, axis=1)": np.take_along_axis(x[:2, :, :17], i.astype(int), 1),
        "R.gather_nd(x, pairs)": x[pairs[..., 0], pairs[..., 1]],
        "R.gather_nd(R.permute_dims(x, [0, 2, 1]), pairs, batch_dims=1)": x[
            np.arange(3)[:, None], pairs[..., 1], pairs[..., 0]
        ],
        "R.index_tensor(x, [R.reshape(pairs, (-1, 1)), R.flatten(i)])": x[pairs.reshape(-1, 1), i.ravel()],
    }


def gather_arrays(n, dtype="float32", kind="int64"):
    return {
        "x": random(3, n, 19, dtype=dtype),
        "i": indices(n, 2, 5, 17, dtype=kind),
        "far": indices(100, 23, dtype=kind),
        "pairs": indices(min(n, 3), 3, 4, 2, dtype=kind),
    }


@pytest.mark.parametrize(("dtype", "kind"), [("float16", "int8"), ("float64", "uint32")])
def test_gathers(dtype, kind):
    agree(gathers, gather_arrays(7, dtype, kind))


def test_gathers_of_any_size():
    agree(gathers, *map(gather_arrays, (1, 7, 64)), symbolic={"x": (3, "n", 19)})


@pytest.mark.parametrize("dims", [{"x": 1, "i": 2}, {"x": 2, "pairs": 0, "far": 0}])
def test_gathers_on_a_mesh(dims):
    agree(gathers, gather_arrays(7), mesh=on_three_devices(**dims))


@on_cuda_too
def test_an_index_is_not_lost_in_fusion():
    x = np.arange(16, dtype="f4").reshape(4, 4)
    compiled = build("R.take(x + R.const(1.0), i, axis=0)", {"x": x, "i": ((), "int64")})
    np.testing.assert_array_equal(compiled(x, np.array(2)), x[2] + 1)
    assert len(compiled.schedules) == 1


@on_cuda_too
@on_every_target
def test_negative_indices_count_from_the_end(target):
    assert run("R.take(x, i)", target, x=ONE_TO_FIVE, i=np.array([-1, -3, 0])).tolist() == [5, 3, 1]


@on_cuda_too
@pytest.mark.parametrize(
    "body",
    [
        "R.take(x, i)",
        "R.sum(R.gather_elements(x, i))",
        "R.concat([x, R.gather_nd(x, R.expand_dims(i, 1))])",
        "R.index_tensor(x, [i])",
        "R.scatter_elements(x, i, R.astype(i, 'float32'), reduction='add')",
        "R.index_put(x, [i], R.const(0.0))",
    ],
)
def test_an_index_out_of_range_fails_the_call(body):
    compiled = build(body, {"x": ONE_TO_FIVE, "i": ((2,), "int64")})
    for index in (7, 5, -6, 2**40, 2**62, -(2**63)):
        with pytest.raises(ValueError, match="out of range for an axis of size 5"):
            compiled(ONE_TO_FIVE, np.array([1, index]))
    assert np.isfinite(compiled(ONE_TO_FIVE, np.array([4, -5]))).all()


def test_a_huge_unsigned_index_is_not_a_negative_one():
    with pytest.raises(ValueError, match="out of range"):
        run("R.take(x, i)", x=ONE_TO_FIVE, i=np.array([2**64 - 1], "uint64"))


@on_cuda_too
def test_a_table_of_more_than_2_to_the_31_elements():
    table = np.zeros((2**21 + 3, 2**10), "int8")  # pages that are never touched take no memory
    table[-1] = np.arange(2**10) % 100
    compiled = build("(R.take(x, i, axis=0), R.take(R.flatten(x), -i))", {"x": table, "i": ((2,), "int32")})
    rows, elements = compiled.function(table, np.array([2**21 + 2, 1], "int32"))
    np.testing.assert_array_equal(rows, table[[-1, 1]])
    assert elements.tolist() == [0, table[-1, -1]]


def scattered(x, key, updates, combine):
    result = x.astype("f8")
    for at in np.ndindex(np.broadcast(*key).shape):
        place = tuple(each[at] for each in np.broadcast_arrays(*key))
        result[place] = combine(result[place], updates[at])
    return result.astype(x.dtype)


COMBINATIONS = {"update": lambda _, new: new, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}


def scatters(x, i, u, pairs, rows):
    elements = (np.arange(2)[:, None, None], i, np.arange(3))
    slices = (pairs[:, 0], pairs[:, 1])
    put = "R.index_put(x, (R.take(pairs, R.const(0), axis=1), R.take(pairs, R.const(1), axis=1)), rows"
    cases = {
        f"{put})": scattered(x, slices, rows, COMBINATIONS["update"]),
        f"{put}, accumulate=True)": scattered(x, slices, rows, np.add),
    }
    for name, combine in COMBINATIONS.items():
        cases[f"R.scatter_elements(x, i, u, axis=1, reduction='{name}')"] = scattered(x, elements, u, combine)
        cases[f"R.scatter_nd(x, pairs, rows, '{name}')"] = scattered(x, slices, rows, combine)
    return cases


def scatter_arrays(n, count, dtype="float32"):
    return {
        "x": random(3, n, 5, dtype=dtype),
        "i": indices(n, 2, count, 3),
        "u": random(2, count, 3, dtype=dtype),
        "pairs": indices(min(n, 3), count, 2),
        "rows": random(count, 5, dtype=dtype),
    }


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_scatters_of_any_size(dtype):
    symbolic = {"x": (3, "n", 5), "i": (2, "k", 3), "u": (2, "k", 3), "pairs": ("k", 2), "rows": ("k", 5)}
    agree(scatters, *(scatter_arrays(n, count, dtype) for n, count in [(7, 6), (1, 3), (4, 0)]), symbolic=symbolic)


@on_cuda_too
def test_scatters_on_a_mesh():
    agree(scatters, scatter_arrays(7, 4), mesh=on_three_devices(x=1, rows=0))
