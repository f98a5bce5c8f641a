import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices, wide
from tests.harness import build, on_cuda_too, random


def in_layout(x, source, target):
    return np.einsum(f"{source}->{target}", x)


def convolve(x, w, strides, padding, dilation, groups=1):
    """Channels first, and the weight as OI...: a shifted slice of the padded image for each tap."""
    rank = x.ndim - 2
    x = np.pad(wide(x), [(0, 0), (0, 0), *zip(padding[:rank], padding[rank:], strict=True)])
    room = np.subtract(x.shape[2:], np.multiply(np.subtract(w.shape[2:], 1), dilation))
    total = 0
    for tap in np.ndindex(w.shape[2:]):
        starts = np.multiply(tap, dilation)
        window = x[(..., *map(slice, starts, starts + room, strides))]
        parts = zip(np.split(window, groups, 1), np.split(wide(w)[(..., *tap)], groups), strict=True)
        total += np.concatenate([np.einsum("ni...,oi->no...", *part) for part in parts], 1)
    return total


def spread(x, w, strides, padding, extra, dilation, groups=1):
    """The transposed convolution, with the weight as IO...: each tap adds the image to a strided slice."""
    rank = x.ndim - 2
    reach = np.multiply(np.subtract(x.shape[2:], 1), strides) + 1
    sizes = reach + np.multiply(np.subtract(w.shape[2:], 1), dilation) + extra
    total = np.zeros((len(x), w.shape[1] * groups, *sizes))
    for tap in np.ndindex(w.shape[2:]):
        starts = np.multiply(tap, dilation)
        parts = zip(np.split(wide(x), groups, 1), np.split(wide(w)[(..., *tap)], groups), strict=True)
        image = np.concatenate([np.einsum("ni...,io->no...", *part) for part in parts], 1)
        total[(..., *map(slice, starts, starts + reach, strides))] += image
    return total[(..., *map(slice, padding[:rank], sizes - padding[rank:]))]


def planar(x, w, halves, depthwise):
    channels_last = "R.permute_dims(x, [0, 2, 3, 1]), R.permute_dims(w, [2, 3, 1, 0])"
    cases = {
        "R.nn.conv2d(x, w, padding=1)": convolve(x, w, (1, 1), (1,) * 4, (1, 1)),
        "R.nn.conv2d(x, w, [2, 3], [1, 4, 2, 0], [1, 2])": convolve(x, w, (2, 3), (1, 4, 2, 0), (1, 2)),
        "R.nn.conv2d(x, halves, padding=(0, 2), groups=2)": convolve(x, halves, (1, 1), (0, 2, 0, 2), (1, 1), 2),
        "R.nn.conv2d(x, depthwise, 2, 1, groups=6)": convolve(x, depthwise, (2, 2), (1,) * 4, (1, 1), 6),
        f"R.nn.conv2d({channels_last}, padding=2, data_layout='NHWC', kernel_layout='HWIO', out_layout='WCNH')": (
            in_layout(convolve(x, w, (1, 1), (2,) * 4, (1, 1)), "NCHW", "WCNH")
        ),
    }
    return {text: value.astype(x.dtype) for text, value in cases.items()}


def planar_arrays(*sizes, dtype="float32"):
    shapes = {"x": (sizes[0], 6, *sizes[1:]), "w": (7, 6, 3, 2), "halves": (10, 3, 1, 3), "depthwise": (12, 1, 3, 3)}
    return {name: random(*shape, dtype=dtype) for name, shape in shapes.items()}


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64", "int32"])
def test_conv2d(dtype):
    agree(planar, planar_arrays(2, 7, 11, dtype=dtype))


def test_conv2d_of_any_size():
    runs = [planar_arrays(*sizes) for sizes in [(2, 7, 11), (1, 1, 1), (0, 3, 3), (1, 23, 41)]]
    compiled = agree(planar, *runs, symbolic={"x": ("n", 6, "h", "w")})
    assert "fallback" not in compiled.schedules


@pytest.mark.parametrize("dims", [{"x": 0}, {"x": 1}, {"x": 2}, {"w": 0, "halves": 0, "depthwise": 0}])
@pytest.mark.sampled
def test_conv2d_on_a_mesh(dims):
    agree(planar, planar_arrays(4, 6, 5), mesh=on_three_devices(**dims))


def test_other_ranks():
    def cases(line, w1, cube, w3):
        return {
            "R.nn.conv1d(line, w1, 3, [2, 0], 2, groups=2)": convolve(line, w1, (3,), (2, 0), (2,), 2),
            "R.nn.conv1d_transpose(line, w1, 3, [2, 1], 1)": spread(line, w1, (3,), (2, 1), (1,), (1,)),
            "R.nn.conv3d(cube, w3, [1, 2, 1], [1, 0, 2])": convolve(cube, w3, (1, 2, 1), (1, 0, 2) * 2, (1,) * 3),
            "R.nn.conv3d_transpose(cube, w3, 2, 1)": spread(cube, w3, (2,) * 3, (1,) * 6, (0,) * 3, (1,) * 3),
        }

    shapes = {"line": (2, 4, 29), "w1": (4, 2, 5), "cube": (1, 3, 4, 5, 6), "w3": (3, 3, 2, 3, 2)}
    agree(cases, {name: random(*shape, dtype="float64") for name, shape in shapes.items()})


def transposed(x, w):
    settings = [
        ((1, 1), (0, 0, 0, 0), (0, 0), (1, 1), 1),
        ((2, 2), (1, 1, 1, 1), (1, 1), (1, 1), 1),
        ((3, 5), (2, 0, 0, 1), (2, 0), (2, 1), 2),
        ((4, 6), (1, 3, 0, 0), (0, 3), (2, 4), 3),
        ((2, 1), (0, 1, 1, 2), (0, 0), (2, 3), 6),
    ]
    cases = {f"R.nn.conv2d_transpose(x, w, {str(each)[1:-1]})": spread(x, w, *each) for each in settings}
    swapped = "R.permute_dims(x, [0, 2, 3, 1]), R.permute_dims(w), 2, data_layout='NHWC', kernel_layout='WHOI'"
    cases[f"R.nn.conv2d_transpose({swapped})"] = spread(x, w, (2, 2), (0,) * 4, (0, 0), (1, 1)).transpose(0, 2, 3, 1)
    return {text: value.astype(x.dtype) for text, value in cases.items()}


def test_transposed_of_any_size():
    runs = [{"x": random(2, 6, *sizes), "w": random(6, 5, 3, 4)} for sizes in [(5, 7), (1, 1), (2, 37)]]
    compiled = agree(transposed, *runs, symbolic={"x": (2, 6, "h", "w")})
    assert "fallback" not in compiled.schedules


@pytest.mark.filterwarnings("ignore:invalid value")
def test_an_infinite_pixel_reaches_only_its_own_window():
    x = random(1, 6, 4, 5)
    x[0, 1, 2, 2] = np.inf
    agree(transposed, {"x": x, "w": random(6, 5, 3, 4)}, mesh=on_three_devices(x=1))


def test_narrow_operands_are_summed_in_out_dtype():
    def cases(x, w):
        return {"R.nn.conv2d(x, w, out_dtype='int32')": convolve(x, w, (1, 1), (0,) * 4, (1, 1)).astype("int32")}

    agree(cases, {"x": random(1, 9, 5, 5, dtype="int8") * 13, "w": random(4, 9, 3, 3, dtype="int8") * 13})


@on_cuda_too
def test_fused_convolutions_are_given_every_symbol():
    def cases(x, w, bias):
        hidden = convolve(x, w, (2, 2), (1,) * 4, (1, 1))
        want = convolve(hidden, w, (1, 1), (1,) * 4, (1, 1)) + bias
        return {"R.nn.conv2d(R.nn.conv2d(x, w, 2, 1), w, 1, 1) + bias": want.astype("f4")}

    runs = [{"x": random(1, 4, *hw), "w": random(4, 4, 3, 3), "bias": random(4, 1, 1)} for hw in [(9, 14), (2, 33)]]
    assert agree(cases, *runs, symbolic={"x": (1, 4, "h", "w")}).schedules == ["matmul", "matmul"]


def test_a_window_that_does_not_fit_fails_the_call():
    compiled = build("R.nn.conv1d(x, w, strides=4)", {"x": ((1, 1, "n"), "float32"), "w": random(1, 1, 3)})
    with pytest.raises(ValueError, match="spans 3 elements does not fit in n"):
        compiled(random(1, 1, 2), random(1, 1, 3))
