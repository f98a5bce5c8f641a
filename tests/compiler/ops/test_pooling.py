import itertools
import math

import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import random, run


def places(size, taps, stride, before, after, dilation, ceil_mode):
    """For each window along an axis, the places that it holds, those in the padding included."""
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - (taps - 1) * dilation - 1) / stride) + 1
    if ceil_mode and (count - 1) * stride >= size + before:
        count -= 1
    starts = range(-before, count * stride - before, stride)
    return [range(start, min(start + taps * dilation, size + after), dilation) for start in starts]


def pooled(x, windows, kind, with_padding=False):
    result = np.empty((*x.shape[:2], *map(len, windows)))
    for at, window in zip(np.ndindex(result.shape[2:]), itertools.product(*windows), strict=True):
        inside = [[j for j in axis if 0 <= j < size] for axis, size in zip(window, x.shape[2:], strict=True)]
        values = wide(x)[(..., *np.ix_(*inside))].reshape(*x.shape[:2], -1)
        count = math.prod(map(len, window if with_padding else inside))
        result[(..., *at)] = values.max(-1) if kind == "max" else values.sum(-1) / count
    return result.astype(x.dtype)


def pool(x, kind, taps, strides, padding, dilation, ceil_mode, with_padding):
    rank = len(taps)
    axes = zip(x.shape[2:], taps, strides, padding[:rank], padding[rank:], dilation, strict=True)
    return pooled(x, [places(*axis, ceil_mode) for axis in axes], kind, with_padding)


def adaptive(x, *bins):
    axes = zip(x.shape[2:], bins, strict=True)
    return pooled(x, [[range(j * n // m, math.ceil((j + 1) * n / m)) for j in range(m)] for n, m in axes], "avg")


def pools(x):
    settings = [
        ((3, 3), (2, 2), (1, 1, 1, 1), (1, 1), False, False),
        ((2, 3), (3, 2), (1, 0, 1, 2), (1, 1), True, True),
        ((3, 2), (2, 4), (2, 1, 0, 0), (2, 3), True, False),
    ]
    cases = {
        f"R.nn.{kind}_pool2d(x, {str(each)[1:-1]})": pool(x, kind, *each)
        for kind in ("max", "avg")
        for each in settings
    }
    return cases | {
        "R.nn.avg_pool2d(R.permute_dims(x, [0, 2, 3, 1]), 3, 2, 1, layout='NHWC', out_layout='NCHW')": pool(
            x, "avg", *settings[0]
        ),
        "R.nn.adaptive_avg_pool2d(x, 1)": adaptive(x, 1, 1),
        "R.nn.adaptive_avg_pool2d(x, (3, 7))": adaptive(x, 3, 7),
        "R.nn.adaptive_avg_pool2d(x)": x,
    }


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "int8"])
def test_pools(dtype):
    agree(pools, {"x": random(2, 3, 9, 10, dtype=dtype) * np.array(13).astype(dtype)})


def test_pools_of_any_size():
    runs = [{"x": random(2, 3, *sizes)} for sizes in [(3, 3), (4, 5), (5, 6), (6, 4), (11, 37)]]
    agree(pools, *runs, symbolic={"x": (2, 3, "h", "w")})


@pytest.mark.parametrize("dim", [1, 2])
def test_pools_on_a_mesh(dim):
    agree(pools, {"x": random(1, 4, 12, 7)}, mesh=on_three_devices(x=dim))


def test_other_ranks_count_the_padding_by_default():
    def cases(line, cube):
        return {
            "R.nn.avg_pool1d(line, 3, 2, 1)": pool(line, "avg", (3,), (2,), (1, 1), (1,), False, True),
            "R.nn.max_pool1d(line, 2, 2, ceil_mode=True)": pool(line, "max", (2,), (2,), (0, 0), (1,), True, False),
            "R.nn.avg_pool3d(cube, 2, 2, 1)": pool(cube, "avg", (2,) * 3, (2,) * 3, (1,) * 6, (1,) * 3, False, True),
            "R.nn.max_pool3d(cube, 2)": pool(cube, "max", (2,) * 3, (1,) * 3, (0,) * 6, (1,) * 3, False, False),
            "R.nn.adaptive_avg_pool1d(line, 4)": adaptive(line, 4),
            "R.nn.adaptive_avg_pool3d(cube, (2, 2, 3))": adaptive(cube, 2, 2, 3),
        }

    agree(cases, {"line": random(2, 3, 23), "cube": random(1, 2, 3, 4, 5)})


def test_a_maximum_passes_nan_on():
    x = np.array([[[np.nan, 1, 2, np.nan, -3, -4]]], "f4")
    np.testing.assert_array_equal(run("R.nn.max_pool1d(x, 2, 2)", x=x), [[[np.nan, np.nan, -3]]])
