"""IEEE 754 in fractions: an oracle that does no floating-point arithmetic."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np

DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
ROUNDINGS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}


def rounded(exact, type, rounding="rn"):
    """As a Python float. An exact zero is positive."""
    if exact == 0:
        return 0.0
    info, size = ml_dtypes.finfo(DTYPES[type]), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    quantum = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    result = abs(ROUNDINGS[rounding](exact / quantum) * quantum)
    if result > float(info.max):
        result = math.inf if rounding in ("rn", "rp" if exact > 0 else "rm") else info.max
    return float(result) if exact > 0 else -float(result)


def finite_samples(type, count, seed):
    """A third have any exponent, a third are near one, and a third have so few bits that their sums tie."""
    dtype, random = np.dtype(DTYPES[type]), np.random.default_rng(seed)
    info = ml_dtypes.finfo(dtype)
    arbitrary = np.frombuffer(random.bytes(count * dtype.itemsize), dtype)
    near_one = random.uniform(-2, 2, count).astype(dtype)
    sparse = np.ldexp(random.integers(-5, 6, count), random.integers(-info.nmant - 2, 3, count)).astype(dtype)
    edges = np.array([info.max, -info.max, info.tiny, info.smallest_subnormal, -info.smallest_subnormal], dtype)
    values = np.concatenate([arbitrary, near_one, sparse, np.resize(edges, count // 4)])
    with np.errstate(invalid="ignore"):
        return random.choice(values[np.isfinite(values) & (values != 0)], count)


def fractions(array):
    return [Fraction(value) for value in array.astype(np.float64).tolist()]


def assert_same_bits(actual, expected):
    expected = np.array(expected, np.float64).astype(actual.dtype)
    bits = f"u{actual.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))
