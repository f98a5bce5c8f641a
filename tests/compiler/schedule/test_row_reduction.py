import numpy as np
import pytest

from tests.harness import assert_close, build, load, on_every_target, on_the_cpu_only, random

pytestmark = on_the_cpu_only

BODY = "(R.nn.softmax(x), R.nn.log_softmax(y), R.nn.layer_norm(z, gain, gain, -1))"


def build_all(rows, length, **settings):
    types = dict.fromkeys("xyz", ((rows, length), "float32")) | {"gain": ((length,), "float32")}
    compiled = build(BODY, types, **settings)
    assert set(compiled.schedules) == {"row_reduction"}
    return compiled


def check(compiled, x):
    gain, wide = random(x.shape[1], seed=1), x.astype("f8")
    with np.errstate(all="ignore"):
        shifted, centred = wide - wide.max(1, keepdims=True), wide - wide.mean(1, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
        expected = np.exp(logs), logs, centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-5) * gain + gain
    results = compiled(x, x, x, gain)
    for got, want in zip(results, expected, strict=True):
        assert_close(got, want, "float32")
    return results, gain


def with_special_rows(x):
    """Each between two ordinary rows, which it must not reach."""
    x[1, 0], x[3, -1], x[5, x.shape[1] // 2] = np.nan, np.nan, np.nan
    x[7, -1], x[9, 0], x[11] = np.inf, -np.inf, -np.inf
    return x


@on_every_target
def test_rows_of_any_length(target):
    compiled = build_all("n", "m", target=target, threads=3)
    for length in (1, 3, 7, 8, 9, 31, 32, 33, 47, 100, 513, 1031):
        check(compiled, with_special_rows(random(13 + 4000 // length, length)))
    check(compiled, random(0, 5))


@pytest.mark.parametrize("length", [5, 23, 48, 1001])
def test_a_row_does_not_depend_on_its_batch_or_its_thread(length):
    compiled, x = build_all("n", length, threads=3), with_special_rows(random(211, length))
    results, gain = check(compiled, x)
    for got, rest in zip(results, load(compiled.artifact, threads=1)["main"](*[x[1:]] * 3, gain), strict=True):
        np.testing.assert_array_equal(got[1:], rest)


def test_reductions_that_share_a_pass_keep_their_own_results():
    body = 'x * R.sum(x, 1, True) - R.max(x, 1, True) + R.astype(R.argmin(x, 1, True), "float32") + R.min(y, 1, True)'
    compiled = build(body, {"x": (("n", "m"), "float32"), "y": (("n", "k"), "float32")})
    assert compiled.schedules == ["row_reduction"]
    for length, other in [(3, 70), (77, 5)]:
        x, y = random(45, length).round(), random(45, other)
        shift = x.argmin(1) - x.max(1) + y.min(1)
        assert_close(compiled(x, y), x * x.sum(1, keepdims=True) + shift[:, None], "float32")
