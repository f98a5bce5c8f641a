import math
from fractions import Fraction

import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import random, run

HALF = Fraction(1, 2)
SOURCES = {
    "half_pixel": lambda j, old, new: (j + HALF) * old / new - HALF,
    "pytorch_half_pixel": lambda j, old, new: (j + HALF) * old / new - HALF if new > 1 else 0,
    "align_corners": lambda j, old, new: Fraction(j * (old - 1), new - 1) if new > 1 else 0,
    "asymmetric": lambda j, old, new: Fraction(j * old, new),
    "tf_half_pixel_for_nn": lambda j, old, new: (j + HALF) * old / new,
}
ROUNDINGS = {
    "round": round,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
    "floor": math.floor,
    "ceil": math.ceil,
}


def nearest(rounding):
    return lambda place, pixel: float(pixel == ROUNDINGS[rounding](place))


def tent(place, pixel):
    return max(0, 1 - abs(place - pixel))


def keys(a):
    def weight(place, pixel):
        d = float(abs(place - pixel))
        return np.polyval([a + 2, -a - 3, 0, 1] if d <= 1 else [a, -5 * a, 8 * a, -4 * a], d) if d < 2 else 0

    return weight


def resized(x, sizes, source, kernel, exclude=False):
    """A matrix for each axis, which weighs every pixel for every place."""
    result = wide(x)
    for dim, new in enumerate(sizes, start=2):
        old = x.shape[dim]
        matrix = np.zeros((old, new))
        for j in range(new):
            for pixel in range(old) if exclude else range(-3, old + 3):
                matrix[np.clip(pixel, 0, old - 1), j] += kernel(source(j, old, new), pixel)
        result = np.moveaxis(np.tensordot(result, matrix / matrix.sum(0), (dim, 0)), -1, dim)
    return result.astype(x.dtype)


def resizes(x, like):
    size, start = like.shape, "R.image.resize2d(x, R.shape_of(like)"
    cases = {
        f"{start}, method='cubic')": resized(x, size, SOURCES["half_pixel"], keys(-0.75)),
        f"{start}, method='cubic', cubic_alpha=-0.5, cubic_exclude=1)": resized(
            x, size, SOURCES["half_pixel"], keys(-0.5), exclude=True
        ),
    }
    for (mode, source), rounding in zip(SOURCES.items(), ROUNDINGS, strict=True):
        aligned = f"{start}, coordinate_transformation_mode='{mode}'"
        cases[f"{aligned})"] = resized(x, size, source, tent)
        for each in (rounding, "round"):
            text = f"{aligned}, method='nearest_neighbor', rounding_method='{each}')"
            cases[text] = resized(x, size, source, nearest(each))
    return cases


def test_resizing_any_size():
    pairs = [((4, 6), (8, 4)), ((5, 3), (1, 23)), ((1, 9), (3, 17)), ((8, 12), (4, 24))]
    runs = [{"x": random(2, 3, *old), "like": random(*new)} for old, new in pairs]
    agree(resizes, *runs, symbolic={"x": (2, 3, "h", "w"), "like": ("p", "q")})


@pytest.mark.parametrize("mesh", [None, on_three_devices(x=2)])
@pytest.mark.sampled
def test_resizing_float16(mesh):
    agree(resizes, {"x": random(1, 2, 6, 7, dtype="float16"), "like": random(12, 5)}, mesh=mesh)


def test_layouts_ranks_and_dtypes():
    def cases(x, cube):
        planar = resized(wide(x).transpose(0, 3, 1, 2), (9, 9), SOURCES["half_pixel"], tent)
        return {
            "R.image.resize2d(x, 9, layout='NHWC', out_dtype='float32')": planar.transpose(0, 2, 3, 1).astype("f4"),
            "R.image.resize3d(cube, (3, 7, 2))": resized(cube, (3, 7, 2), SOURCES["half_pixel"], tent),
        }

    agree(cases, {"x": random(1, 4, 5, 3, dtype="uint8"), "cube": random(1, 2, 2, 3, 4)})


def test_a_crop_that_leaves_the_image_is_filled():
    x = np.arange(25, dtype="f4").reshape(1, 1, 5, 5)
    crop = "roi=(0.2, 0.5, 0.6, 1.25), coordinate_transformation_mode='tf_crop_and_resize', extrapolation_value=-1.0"
    rows, lone = run(f"(R.image.resize2d(x, (2, 4), {crop}), R.image.resize2d(x, 1, {crop}))", x=x)
    np.testing.assert_allclose(rows[0, 0], [[6, 7, 8, -1], [14, 15, 16, -1]], rtol=1e-6)
    np.testing.assert_allclose(lone, [[[[11.5]]]], rtol=1e-6)
