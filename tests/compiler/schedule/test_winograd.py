"""The bounds here are the ones that docs/numerics.md states."""

import numpy as np
import pytest

from tests.compiler.schedule.test_convolution import convolve
from tests.harness import assert_close, build, on_every_target, on_the_cpu_only, random

pytestmark = on_the_cpu_only

BODY = "R.nn.conv2d(x, w, padding={padding})"


def convolution(x, w, padding=1, **settings):
    return build(BODY.format(padding=padding), {"x": x, "w": w}, 1, **settings)


@on_every_target
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_any_size_with_an_epilogue(layout):
    def laid(array):
        return array if layout == "NCHW" else np.ascontiguousarray(array.transpose(0, 2, 3, 1))

    w, shape = random(70, 35, 3, 3), ("n", 35, "h", "v") if layout == "NCHW" else ("n", "h", "v", 35)
    body = f"y = R.nn.conv2d(x, w, padding=1, data_layout={layout!r})\nreturn R.nn.relu(y) - y * R.const(0.5)"
    compiled = build(body, {"x": (shape, "float32"), "w": w}, 1)
    assert (compiled.schedules, compiled.info.workspace_bytes) == (["winograd"], 0)
    for count, *sizes in [(1, 1, 1), (0, 4, 4), (3, 7, 18), (2, 33, 21)]:
        y = convolve(x := random(count, 35, *sizes), w, 1, 1, 1)
        assert_close(compiled(laid(x), w), laid(np.abs(y) / 2), "float32")


@pytest.mark.parametrize(("channels", "size", "padding"), [(64, 30, 0), (400, 7, 1)])
@pytest.mark.parametrize("mean", [0, 3])
@pytest.mark.sampled
def test_the_error_on_normal_values_follows_the_size_of_the_terms(channels, size, padding, mean):
    x, w = random(1, channels, size, size) + mean, random(channels, channels, 3, 3) + mean
    compiled = convolution(x, w, padding)
    assert "winograd" in compiled.schedules
    error = np.abs(compiled(x, w) - convolve(x, w, 1, padding, 1))
    assert error.max() <= 2e-6 * convolve(np.abs(x), np.abs(w), 1, padding, 1).max()


def test_the_error_on_any_values_follows_the_largest_input_of_the_tile():
    channels = 32
    x, w = random(1, channels, 20, 20), random(channels, channels, 3, 3)
    compiled = convolution(x, w)
    assert "winograd" in compiled.schedules
    # Equal channels round alike, and the transforms magnify a corner most.
    equal, corner = np.repeat(x[:, :1], channels, 1), np.zeros_like(w)
    corner[..., 2, 2] = w[:, :1, 0, 0]
    spiked = x.copy()
    spiked[0, 0, 5, 5] = -1e9
    for image, filters in [(equal, corner), (spiked, w), (x * np.exp(8 * x[:, :1].mT), w)]:
        tiles = np.lib.stride_tricks.sliding_window_view(np.pad(np.abs(image[0]).max(0), 1), (6, 6))[::4, ::4]
        largest = tiles.max((2, 3)).repeat(4, 0).repeat(4, 1)
        bound = 176 * (channels + 20) * 2**-24 * largest * np.abs(filters).sum((1, 2, 3))[:, None, None]
        assert (np.abs(compiled(image, filters) - convolve(image, filters, 1, 1, 1)) <= bound).all()


def test_infinity_and_nan_reach_only_the_results_that_read_them():
    x, w = random(1, 32, 20, 20), random(32, 32, 3, 3)
    x[0, 3, 5, 5], x[0, 7, 14, 9], x[0, 0, 0, 19], w[4, 2, 1, 1] = np.inf, np.nan, -np.inf, np.inf
    compiled = convolution(x, w)
    assert "winograd" in compiled.schedules
    with np.errstate(invalid="ignore"):
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(x[0], [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
        expected = (windows.astype("f8") * w[:, :, None, None]).sum((1, 4, 5))
    assert_close(compiled(x, w)[0], expected, "float32")


def test_results_do_not_depend_on_the_number_of_threads():
    x, w = random(1, 48, 19, 23), random(80, 48, 3, 3)
    np.testing.assert_array_equal(*(convolution(x, w, threads=threads)(x, w) for threads in (1, 7)))


def test_an_option_keeps_whole_numbers_exact():
    x, w = (random(*shape, dtype="int8").astype("f4") for shape in ((1, 32, 20, 20), (32, 32, 3, 3)))
    np.testing.assert_array_equal(convolution(x, w, options={"winograd": False})(x, w), convolve(x, w, 1, 1, 1))


@pytest.mark.parametrize("attributes", ["strides=2", "dilation=2"])
def test_other_windows_are_left_alone(attributes):
    types = {"x": random(1, 32, 20, 20), "w": random(32, 32, 3, 3)}
    assert build(f"R.nn.conv2d(x, w, {attributes})", types, 1).schedules == ["matmul"]
