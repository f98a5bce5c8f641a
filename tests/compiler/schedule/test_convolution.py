"""Convolutions that are large enough for several panels, depth blocks and tasks."""

import numpy as np
import pytest

from tests.harness import assert_close, build, on_every_target, random


def convolve(image, w, stride, padding, groups):
    padded = np.pad(image.astype("f8"), [(0, 0), (0, 0), (padding,) * 2, (padding,) * 2])
    windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))[:, :, ::stride, ::stride]
    pairs = zip(np.split(windows, groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwyx,ocyx->nohw", part, own, optimize=True) for part, own in pairs], 1)


@on_every_target
@pytest.mark.parametrize(("layout", "weight_layout"), [("NCHW", "OIHW"), ("NHWC", "OHWI"), ("NHWC", "HWIO")])
@pytest.mark.parametrize(
    ("channels", "size", "stride", "padding", "groups", "height", "width"),
    [
        (150, 3, 1, 1, 1, 13, 11),
        (150, 3, 1, 1, 1, "h", "w"),
        (3, 7, 2, 3, 1, "h", "w"),
        (40, 1, 2, 0, 2, 13, 37),
        (70, 3, 3, 2, 70, 13, 70),
    ],
)
@pytest.mark.sampled
def test_one_kernel_and_no_copy_of_the_image(
    channels, size, stride, padding, groups, height, width, layout, weight_layout, target
):
    def laid(array, letters, plain="NCHW"):
        return np.ascontiguousarray(array.transpose([plain.index(letter) for letter in letters]))

    w, bias = random(70, channels // groups, size, size), random(1, 70, 1, 1)
    weights = {"w": laid(w, weight_layout, "OIHW"), "bias": laid(bias, layout)}
    shape = tuple({"N": 2, "C": channels, "H": height, "W": width}[letter] for letter in layout)
    attributes = (
        f"strides={stride}, padding={padding}, groups={groups}, data_layout={layout!r}, kernel_layout={weight_layout!r}"
    )
    body = f"R.nn.relu(R.nn.conv2d(x, w, {attributes}) + bias)"
    compiled = build(body, {"x": (shape, "float32")} | weights, 1, target=target, options={"winograd": False})
    assert compiled.schedules == ["matmul"] or (groups == channels and compiled.schedules != ["fallback"])
    assert compiled.info.workspace_bytes == 0
    for sizes in [(height, width)] if height != "h" else [(1, 1), (9, 40), (17, 5)]:
        image = random(2, channels, *sizes)
        expected = np.maximum(convolve(image, w, stride, padding, groups) + bias, 0)
        assert_close(compiled(laid(image, layout), *weights.values()), laid(expected, layout), "float32")
