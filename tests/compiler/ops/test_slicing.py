import numpy as np
import pytest

from tests.compiler.ops.tables import agree, on_three_devices
from tests.harness import assert_close, build, on_every_target, random, run

LAST = 2**63 - 1


def with_slice(x, key, values):
    result = x.copy()
    result[key] = values
    return result


def joins_and_cuts(x, y):
    return {
        "R.concat([x, y, x], 1)": np.concatenate([x, y, x], 1),
        "R.concat([x, R.strided_slice(x, [2], [3], [1])], axis=-1)": x,
        "R.stack([x, x, R.flip(x, 1)], axis=-2)": np.stack([x, x, x[:, ::-1]], -2),
        "R.split(x, [2, 2, 5, 99], axis=1)": tuple(np.split(x, [2, 2, 5, 99], 1)),
        "R.squeeze(R.split(x, 1), [0])": x,
        "R.split(x, 3, axis=2)": tuple(np.split(x, [7, 14], 2)),
        "R.strided_slice(x, [1, -1], [1, -3], [-1, 2], [2, -4])": x[:, 1:-1:2, -3:2:-4],
        f"R.strided_slice(x, [1], [-2], [{LAST}])": x[:, -2:],
        f"R.strided_slice(x, [1], [{LAST}], [{-LAST}], [-3])": x[:, ::-3],
        "R.strided_slice(x, [1], [-5], [-99], [-1])": x[:, -5:-99:-1],
        "R.strided_slice(x, [1], [y.shape[1] - 3], [y.shape[1] + 2])": x[:, y.shape[1] - 3 : y.shape[1] + 2],
        "R.slice_scatter(x, R.strided_slice(x, [2], [0], [5]), 2, 16, 3, axis=2)": with_slice(
            x, np.s_[..., 2:16:3], x[..., :5]
        ),
    }


@pytest.mark.parametrize("dtype", ["float16", "bool", "int64"])
def test_joining_and_cutting(dtype):
    agree(joins_and_cuts, {"x": random(2, 7, 19, dtype=dtype), "y": random(2, 1, 19, dtype=dtype)})


def test_joining_and_cutting_any_size():
    runs = [{"x": random(2, n, 19), "y": random(2, m, 19)} for n, m in [(7, 4), (1, 2), (0, 3), (37, 0), (0, 0)]]
    agree(joins_and_cuts, *runs, symbolic={"x": (2, "n", 19), "y": (2, "m", 19)})


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_joining_and_cutting_on_a_mesh(dim):
    agree(joins_and_cuts, {"x": random(4, 7, 19), "y": random(4, 5, 19)}, mesh=on_three_devices(x=dim))


def test_an_empty_tensor_is_flattened_and_joined():
    runs = [{"x": random(2, n, 19), "y": random(2, m, 19)} for n, m in [(7, 4), (0, 3), (2, 0)]]
    symbolic = {"x": (2, "n", 19), "y": (2, "m", 19)}
    agree(lambda x, y: {"R.concat((x, y), axis=None)": np.concatenate([x, y], None)}, *runs, symbolic=symbolic)


def test_a_backward_slice_is_scattered_into():
    x, y = random(3, 11), random(3, 3)
    np.testing.assert_array_equal(
        run("R.slice_scatter(x, y, -2, 2, -3, axis=1)", x=x, y=y), with_slice(x, np.s_[:, -2:2:-3], y)
    )


def test_a_thousand_tensors_are_joined():
    x, y = random(2, 3), random(2, 1)
    np.testing.assert_array_equal(run(f"R.concat([{'x, y, ' * 500}], 1)", x=x, y=y), np.hstack([x, y] * 500))


def test_a_slice_that_is_assumed_to_be_inside_is_checked():
    compiled = build("R.strided_slice(x, [0], [-3], [x.shape[0]], assume_inbound=True)", {"x": (("n",), "float32")})
    np.testing.assert_array_equal(compiled(random(5)), random(5)[-3:])
    with pytest.raises(ValueError, match="leaves an axis of size n"):
        compiled(random(2))


def test_sizes_that_must_agree_in_a_join_are_checked_at_the_call():
    compiled = build("R.concat([x, y])", {"x": ((2, "n"), "float32"), "y": ((3, "m"), "float32")})
    with pytest.raises(ValueError, match=r"cannot join \(2, n\) and \(3, m\)"):
        compiled(random(2, 5), random(3, 4))


def repetitions(x, v):
    batch, channels, height, width = x.shape
    squares = x.reshape(batch, channels // 4, 2, 2, height, width).transpose(0, 1, 4, 2, 5, 3)
    widths = [(0, 0), (1, 0), (2, 1), (0, 2)]
    padded = "R.nn.pad(x, [0, 0, 1, 0, 2, 1, 0, 2]"
    return {
        "R.repeat(x, 3, axis=-1)": x.repeat(3, -1),
        "R.repeat(x, 0, axis=1)": x.repeat(0, 1),
        "R.repeat(x, 2)": x.repeat(2),
        "R.tile(x, [2, 3])": np.tile(x, (2, 3)),
        "R.tile(v, [2, 1, 3])": np.tile(v, (2, 1, 3)),
        "R.flip(x, -1)": x[..., ::-1],
        "R.meshgrid([v, R.flatten(x)], 'xy')": tuple(np.meshgrid(v, x.ravel(), indexing="xy")),
        "R.meshgrid([v, R.flip(v, 0), v])": tuple(np.meshgrid(v, v[::-1], v, indexing="ij")),
        f"{padded}, pad_value=-2.0)": np.pad(x, widths, constant_values=-2),
        f"{padded}, 'reflect')": np.pad(x, widths, "reflect"),
        f"{padded}, 'replicate')": np.pad(x, widths, "edge"),
        f"{padded}, 'circular')": np.pad(x, widths, "wrap"),
        "R.nn.pad(v, [9, 11], 'circular')": np.pad(v, (9, 11), "wrap"),
        "R.nn.pad(v, [-1, 2])": np.pad(v[1:], (0, 2)),
        "R.nn.pixel_shuffle(x, 2)": squares.reshape(batch, channels // 4, 2 * height, 2 * width),
        "R.nn.batch_flatten(x)": x.reshape(batch, -1),
        "R.nn.dropout(x, 0.9)": (x, np.ones_like(x)),
    }


def test_repeating_and_padding():
    agree(repetitions, {"x": random(2, 8, 3, 5, dtype="int8"), "v": random(4, dtype="int8")})


def test_repeating_and_padding_any_size():
    runs = [{"x": random(2, 8, *sizes), "v": random(n)} for *sizes, n in [(3, 3, 1), (5, 23, 7), (2, 1, 2)]]
    agree(repetitions, *runs, symbolic={"x": (2, 8, "h", "w"), "v": ("n",)})


@pytest.mark.parametrize("dim", [1, 3])
def test_repeating_and_padding_on_a_mesh(dim):
    agree(repetitions, {"x": random(2, 16, 3, 7), "v": random(4)}, mesh=on_three_devices(x=dim, v=0))


@on_every_target
@pytest.mark.parametrize(("count", "stride"), [(2, 2), (3, 2), (4, 2), (2, 4), (5, 3)])
def test_a_short_strided_read_stays_inside_its_tensor(count, stride, target):
    x, r = random(3, count, stride), random(3, 1, 1)
    body = "(R.strided_slice(x, [2], [0], [1]) - R.strided_slice(x, [2], [1], [2])) * r"
    assert_close(run(body, target, x=x, r=r), (x[..., :1] - x[..., 1:2]) * r)
