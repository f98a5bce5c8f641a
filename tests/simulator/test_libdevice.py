"""NVIDIA's math library against NumPy. Its algorithms hold only if every rounding and bit operation is exact."""

import math

import numpy as np
import pytest

from tests.simulator.running import compiled, launch

COUNT = 1 << 14


def by_math(function):
    return lambda x: np.array([function(each) for each in x.astype(np.float64)], np.longdouble)


def round_half_away(x):
    return np.trunc(x + np.copysign(np.longdouble(0.5), x) * (np.abs(x) < 2.0**53))


# The reference, and the greatest error in ulps that CUDA's programming guide gives, for float and for double.
FUNCTIONS = {
    "exp": (np.exp, 2, 1),
    "exp2": (np.exp2, 2, 1),
    "expm1": (np.expm1, 1, 1),
    "log": (np.log, 1, 1),
    "log2": (np.log2, 1, 1),
    "log1p": (np.log1p, 1, 1),
    "erf": (by_math(math.erf), 2, 2),
    "sin": (np.sin, 2, 2),
    "cos": (np.cos, 2, 2),
    "tan": (np.tan, 4, 2),
    "asin": (np.arcsin, 2, 2),
    "acos": (np.arccos, 2, 2),
    "atan": (np.arctan, 2, 2),
    "sinh": (np.sinh, 3, 2),
    "cosh": (np.cosh, 2, 1),
    "tanh": (np.tanh, 2, 1),
    "asinh": (np.arcsinh, 3, 3),
    "acosh": (np.arccosh, 4, 3),
    "atanh": (np.arctanh, 3, 2),
    "cbrt": (np.cbrt, 1, 1),
    "rsqrt": (lambda x: 1 / np.sqrt(x), 2, 1),
    "round": (round_half_away, 0, 0),
    "rint": (np.rint, 0, 0),
    "floor": (np.floor, 0, 0),
    "pow": (np.power, 4, 2),
    "atan2": (np.arctan2, 3, 2),
    "hypot": (np.hypot, 3, 2),
    "fmod": (np.fmod, 0, 0),
}
BINARY = ("pow", "atan2", "hypot", "fmod")
SOURCE = "".join(
    f'extern "C" __global__ void {name}_{type}({type} *out, const {type} *x, const {type} *y) {{'
    f"  int i = blockIdx.x * blockDim.x + threadIdx.x;"
    f"  out[i] = {name}{suffix}(x[i]{', y[i]' if name in BINARY else ''});"
    f"}}\n"
    for name in FUNCTIONS
    for type, suffix in (("float", "f"), ("double", ""))
)


def samples(dtype, seed):
    """Every pair of special values first. Then ordinary and arbitrary ones, mixed so that warps diverge."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    special = np.array([0, 0.5, 1, 2, 3, np.pi, 1e5, 1e22, info.smallest_subnormal, info.tiny, info.max, np.inf], dtype)
    special = np.concatenate([special, -special, [dtype(np.nan)]])
    pairs = np.meshgrid(special, special)[seed % 2].ravel()
    arbitrary = np.frombuffer(random.bytes(COUNT * info.bits // 8), dtype)
    ordinary = (random.uniform(-1, 1, COUNT) * random.choice([1, 4, 100], COUNT)).astype(dtype)
    mixed = np.where((random.random(COUNT) < 0.3) & ~np.isnan(arbitrary), arbitrary, ordinary)
    return np.concatenate([pairs, mixed])[:COUNT]


def ranks(x):
    """Neighbouring floats get neighbouring integers."""
    magnitudes = np.abs(x).view(f"i{x.itemsize}").astype(object)
    return np.where(np.signbit(x), -magnitudes, magnitudes)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_is_as_accurate_as_documented(name, type, dtype):
    reference, *bounds = FUNCTIONS[name]
    x, y, actual = samples(dtype, 0), samples(dtype, 1), np.empty(COUNT, dtype)
    counts = launch(compiled(SOURCE).kernel(f"{name}_{type}"), COUNT // 128, 128, actual, x, y)
    # Lanes that had not come together again would store scattered elements. Only the tables of sines are scattered.
    assert counts.uncoalesced_accesses == 0 or name in ("sin", "cos", "tan")
    with np.errstate(all="ignore"):
        expected = reference(*(each.astype(np.longdouble) for each in (x, y)[: 1 + (name in BINARY)])).astype(dtype)
    np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))
    errors = np.abs(ranks(actual) - ranks(expected)) * numbers
    worst = errors.argmax()
    assert errors[worst] <= bounds[type == "double"], (x[worst], y[worst], actual[worst], expected[worst])
