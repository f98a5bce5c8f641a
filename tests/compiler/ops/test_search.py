import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import build, on_cuda_too, on_every_target, random, run


def searches(x):
    return {
        "R.argmax(x, axis=1)": x.argmax(1),
        "R.argmin(x, axis=-1, keepdims=True)": x.argmin(-1, keepdims=True),
        "R.argmax(x, axis=0, keepdims=True)": x.argmax(0, keepdims=True),
        "R.argmin(x, axis=0)": x.argmin(0),
        "R.argmax(x)": x.argmax(),
        "R.argmin(x, keepdims=True)": x.argmin(keepdims=True),
    }


def with_ties(dtype, *shape):
    x = random(*shape, dtype="int8").astype(dtype)
    if x.dtype.kind == "f":
        x[0], x[-1, 3::7] = -np.inf, np.nan
    return x


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint64", "bool"])
@pytest.mark.sampled
def test_the_first_extreme_or_the_first_nan_is_found(dtype):
    runs = [{"x": with_ties(dtype, *shape)} for shape in [(1, 1), (5, 139), (70, 3), (2, 40001)]]
    agree(searches, *runs, symbolic={"x": ("n", "m")})


@on_cuda_too
@on_every_target
def test_argmax_gives_the_index_in_the_whole_tensor(target):
    mesh = {"meshes": [{"shape": [2]}], "placements": {"x": "S[0]"}}
    assert run("R.argmax(x, axis=0)", target, mesh, x=np.array([10, 5, 3, 18], "f4")) == 3


def test_searches_on_a_mesh():
    agree(searches, {"x": with_ties("float32", 7, 20)}, mesh=on_three_devices(x=0))


def test_nothing_has_no_argmax():
    with pytest.raises(ValueError, match=r"axis 1 of \(2, n\) is empty"):
        build("R.argmax(x, 1)", {"x": ((2, "n"), "float32")})(random(2, 0))


def scans(x):
    sums, products = wide(x).cumsum(1), wide(x).cumprod(0)
    return {
        "R.cumsum(x, axis=1)": sums.astype(x.dtype),
        "R.cumsum(x, axis=-1, exclusive=True)": (sums - x).astype(x.dtype),
        "R.cumsum(x, dtype='float64')": wide(x).cumsum(),
        "R.cumsum(x > R.zeros_like(x), 0, 'int64')": (x > 0).cumsum(0),
        "R.cumprod(x, axis=0)": products.astype(x.dtype),
        "R.cumprod(x, axis=0, exclusive=True)": np.insert(products, 0, 1, 0)[:-1].astype(x.dtype),
    }


@pytest.mark.parametrize("dtype", ["float16", "float32", "int32"])
def test_scans(dtype):
    runs = [{"x": random(*shape, dtype=dtype)} for shape in [(3, 301), (1, 1), (0, 2), (2, 0)]]
    agree(scans, *runs, symbolic={"x": ("n", "m")})


def test_scans_on_a_mesh():
    agree(scans, {"x": random(4, 7)}, mesh=on_three_devices(x=1))


@on_cuda_too
def test_a_float16_scan_runs_in_float32():
    assert run("R.cumsum(x)", x=np.ones(4096, "f2"))[-1] == 4096


def sorts(x):
    rising = x.argsort(1, kind="stable")
    falling = x.shape[1] - 1 - x[:, ::-1].argsort(1, kind="stable")[:, ::-1]
    return {
        "R.sort(x, axis=0)": np.sort(x, 0),
        "R.sort(x, descending=True)": np.sort(x)[:, ::-1],
        "R.argsort(x)": rising.astype("int32"),
        "R.argsort(x, 1, descending=True, dtype='int64')": falling,
        "R.median(x, 1)": (np.sort(x)[:, (x.shape[1] - 1) // 2], rising[:, (x.shape[1] - 1) // 2]),
        "R.median(x, keepdims=True)": np.sort(x, None)[(x.size - 1) // 2].reshape(1, 1),
        "R.topk(x, k=2)": (np.take_along_axis(x, falling[:, :2], 1), falling[:, :2].astype("int32")),
        "R.topk(x, k=1, ret_type='indices', largest=False, dtype='int64')": rising[:, :1],
        "R.topk(x, k=0, axis=0, ret_type='values')": np.sort(x, 0)[::-1],
    }


@pytest.mark.parametrize("dtype", ["float16", "int64"])
def test_sorting_is_stable_and_puts_nan_last(dtype):
    runs = [{"x": with_ties(dtype, *shape)} for shape in [(1, 2), (4, 16), (5, 17), (3, 1031)]]
    compiled = agree(sorts, *runs, symbolic={"x": ("n", "m")})
    with pytest.raises(ValueError, match="cannot pick 2 of m elements"):
        compiled(with_ties(dtype, 3, 1))


@on_cuda_too
def test_sorting_fixed_sizes():
    agree(sorts, {"x": with_ties("float32", 4, 33)})


def test_bucketize():
    def cases(x, edges):
        return {
            "R.bucketize(x, edges)": np.searchsorted(edges, x),
            "R.bucketize(x, edges, out_int32=True, right=True)": np.searchsorted(edges, x, "right").astype("int32"),
        }

    agree(cases, {"x": with_ties("float32", 3, 21), "edges": np.array([-4, 0, 0, 5], "f4")})
