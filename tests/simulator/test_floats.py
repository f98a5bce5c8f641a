"""Float instructions, bit for bit."""

import itertools
import math
import operator
from fractions import Fraction

import numpy as np
import pytest

from tests.simulator.assembly import evaluate
from tests.simulator.exact_floats import DTYPES, ROUNDINGS, assert_same_bits, finite_samples, fractions, rounded

NAN, INF, TINY = math.nan, math.inf, 2.0**-140


def square_root(a):
    """Inexact roots get a last half bit, far below any that a rounding keeps."""
    root = math.isqrt(scaled := int(a * 4**1200))
    return Fraction(2 * root + (root * root != scaled), 2**1201)


ARITHMETIC = {
    "add": (2, operator.add),
    "sub": (2, operator.sub),
    "mul": (2, operator.mul),
    "fma": (3, lambda a, b, c: a * b + c),
    "div": (2, operator.truediv),
    "rcp": (1, lambda a: 1 / a),
    "sqrt": (1, square_root),
}


def check_arithmetic(name, rounding, type, sources):
    actual = evaluate(f"{name}.{rounding}.{type} d, {', '.join('abc'[: len(sources)])}", DTYPES[type], *sources)
    exact = map(ARITHMETIC[name][1], *map(fractions, sources))
    assert_same_bits(actual, [-0.0 if x == 0 and rounding == "rm" else rounded(x, type, rounding) for x in exact])


@pytest.mark.parametrize(
    ("name", "rounding", "type"),
    [
        *itertools.product(ARITHMETIC, ROUNDINGS, ["f32", "f64"]),
        *itertools.product(["add", "sub", "mul", "fma"], ["rn"], ["f16", "bf16"]),
    ],
)
def test_arithmetic_rounds_once(name, rounding, type):
    sources = [finite_samples(type, 600, seed) for seed in range(ARITHMETIC[name][0])]
    check_arithmetic(name, rounding, type, [np.abs(sources[0])] if name == "sqrt" else sources)


@pytest.mark.parametrize(("type", "precision"), [("bf16", 8), ("f32", 24), ("f64", 53)])
def test_a_tiny_addend_breaks_the_tie_of_a_product(type, precision):
    a = np.array([1 + k * 2.0 ** (1 - precision) for k in (1, 1, 3, 3)], DTYPES[type])
    c = np.array([2.0**-120, -(2.0**-120)] * 2, DTYPES[type])
    check_arithmetic("fma", "rn", type, [a, np.full_like(a, 1.5), c])


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize(("to", "of"), [*itertools.product(["f16", "bf16"], ["f32", "f64"]), ("f32", "f64")])
def test_narrowing(to, of, rounding):
    near = finite_samples(to, 200, 1)
    above = (near.view(f"u{near.itemsize}") - 1).view(near.dtype)
    ties = ((near.astype(np.float64) + above.astype(np.float64)) / 2).astype(DTYPES[of])
    overflows = np.array([65504, 65519.99, 65520, 65536, -65520, 3.39e38, -3.4e38], DTYPES[of])
    x = np.concatenate([finite_samples(of, 300, 0), ties, np.nextafter(ties, INF), np.nextafter(ties, 0), overflows])
    x = x[x != 0]
    actual = evaluate(f"cvt.{rounding}.{to}.{of} d, a", DTYPES[to], x)
    assert_same_bits(actual, [rounded(each, to, rounding) for each in fractions(x)])
    special = np.array([0.0, -0.0, INF, -INF], DTYPES[of])
    assert_same_bits(evaluate(f"cvt.{rounding}.{to}.{of} d, a", DTYPES[to], special), special)


@pytest.mark.parametrize("to", ["f32", "f64"])
@pytest.mark.parametrize("of", ["f16", "bf16"])
def test_widening_every_half(to, of):
    x = np.arange(1 << 16, dtype=np.uint16).view(DTYPES[of])
    actual = evaluate(f"cvt.{to}.{of} d, a", DTYPES[to], x)
    with np.errstate(invalid="ignore"):
        numbers = ~np.isnan(x)
    assert_same_bits(actual[numbers], x[numbers])
    assert np.isnan(actual[~numbers]).all()


INTEGERS = {f"{kind}{8 * size}": np.dtype(f"{code}{size}") for kind, code in ("uu", "si") for size in (1, 2, 4, 8)}


@pytest.mark.parametrize("integer", INTEGERS)
@pytest.mark.parametrize("type", DTYPES)
def test_to_and_from_integers(integer, type):
    dtype, limits, random = INTEGERS[integer], np.iinfo(INTEGERS[integer]), np.random.default_rng(0)
    whole = np.frombuffer(random.bytes(64 * dtype.itemsize), dtype) >> random.integers(0, limits.bits, 64).astype(dtype)
    whole = np.concatenate([whole, np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype)])
    with np.errstate(over="ignore"):
        edges = np.array([0.5, 1.5, 2.5, -0.5, -1.5, limits.max, limits.max + 1, limits.min], float).astype(
            DTYPES[type]
        )
    x = np.concatenate([finite_samples(type, 64, 0), edges[np.isfinite(edges)]])
    for rounding, to_whole in ROUNDINGS.items():
        actual = evaluate(f"cvt.{rounding}i.{integer}.{type} d, a", dtype, x)
        assert actual.tolist() == [min(max(to_whole(each), limits.min), limits.max) for each in fractions(x)]
        actual = evaluate(f"cvt.{rounding}i.{type}.{type} d, a", x.dtype, x)
        assert_same_bits(actual, [math.copysign(to_whole(each), each) for each in fractions(x)])
        if (type, limits.bits) != ("bf16", 64):
            actual = evaluate(f"cvt.{rounding}.{type}.{integer} d, a", x.dtype, whole)
            assert_same_bits(actual, [rounded(Fraction(each), type, rounding) for each in whole.tolist()])

    actual = evaluate(f"cvt.rzi.{integer}.{type} d, a", dtype, np.array([INF, -INF, NAN], x.dtype))
    top_bit = limits.min or 1 << limits.bits - 1
    assert actual.tolist() == [limits.max, limits.min, top_bit if type == "f64" or limits.bits == 64 else 0]


@pytest.mark.parametrize(
    ("mnemonic", "sources", "expected"),
    [
        ("min.f32", (NAN, 1), 1),
        ("max.f32", (1, NAN), 1),
        ("max.f64", (NAN, -1), -1),
        ("max.f32", (NAN, NAN), NAN),
        ("max.NaN.f32", (NAN, 1), NAN),
        ("min.NaN.f32", (1, NAN), NAN),
        ("max.NaN.f32", (INF, -INF), INF),
        ("max.NaN.f16", (1, NAN), NAN),
        ("min.bf16", (2, NAN), 2),
        ("min.f32", (0.0, -0.0), -0.0),
        ("min.f32", (-0.0, 0.0), -0.0),
        ("max.f32", (0.0, -0.0), 0.0),
        ("max.f32", (-0.0, 0.0), 0.0),
        ("sub.f32", (INF, INF), NAN),
        ("mul.f16", (0, INF), NAN),
        ("fma.rn.bf16", (INF, 1, 1), INF),
        ("add.f32", (TINY, TINY), 2 * TINY),
        ("mul.ftz.f32", (-TINY, 2.0**100), -0.0),
        ("mul.ftz.f32", (2.0**-70, -(2.0**-70)), -0.0),
        ("add.ftz.f16", (2.0**-15, 2.0**-14), 2.0**-14),
        ("mul.ftz.f16", (2.0**-8, 2.0**-8), 0),
        ("cvt.rpi.ftz.f32.f32", (TINY,), 0),
        ("cvt.sat.f32.f32", (NAN,), 0),
        ("cvt.sat.f32.f32", (-3,), 0),
        ("add.sat.f32", (0.75, 0.5), 1),
        ("fma.rn.sat.f16", (0.5, 0.5, 0.25), 0.5),
        ("fma.rn.relu.f16", (-2, 2, 1), 0),
        ("fma.rn.relu.bf16", (NAN, 2, 1), NAN),
        ("copysign.f32", (-0.0, 3), -3),
        ("copysign.f64", (1, -3), 3),
        ("neg.f16", (0.0,), -0.0),
        ("abs.bf16", (-2,), 2),
        ("ex2.approx.f32", (-140,), TINY),
        ("ex2.approx.ftz.f32", (-140,), 0),
        ("ex2.approx.f32", (-INF,), 0),
        ("ex2.approx.f16", (3,), 8),
        ("lg2.approx.f32", (TINY,), -140),
        ("lg2.approx.ftz.f32", (TINY,), -INF),
        ("sin.approx.f32", (math.pi / 2,), 1),
        ("cos.approx.f32", (math.pi,), -1),
        ("tanh.approx.f32", (-INF,), -1),
        ("rsqrt.approx.f32", (-0.0,), -INF),
        ("div.full.f32", (2.0**127, 2.0**127), 1),
        ("div.approx.f32", (2.0**127, 2.0**127), 0),
        ("div.approx.f32", (INF, 2.0**127), NAN),
        ("rcp.approx.ftz.f64", (3,), float.fromhex("0x1.55555p-2")),
        ("rsqrt.approx.ftz.f64", (4 + 2.0**-30,), 0.5),
    ],
)
def test_special_cases(mnemonic, sources, expected):
    dtype = DTYPES[mnemonic.rpartition(".")[2]]
    actual = evaluate(f"{mnemonic} d, {', '.join('abc'[: len(sources)])}", dtype, *np.array(sources, dtype)[:, None])
    if math.isnan(expected):
        assert actual.view(f"i{actual.itemsize}")[0] == np.iinfo(f"i{actual.itemsize}").max
    else:
        assert_same_bits(actual, [expected])


@pytest.mark.parametrize("type", DTYPES)
def test_comparisons(type):
    pairs = [*itertools.product([-INF, -1, -0.0, 0.0, 1, NAN], repeat=2)]
    a, b = np.array(pairs, DTYPES[type]).T
    unordered = [math.isnan(x) or math.isnan(y) for x, y in pairs]
    expectations = {"nan": unordered, "num": [not each for each in unordered]}
    for name in "eq ne lt le gt ge".split():
        holds = [*itertools.starmap(getattr(operator, name), pairs)]
        expectations[name] = [x and not nan for x, nan in zip(holds, unordered, strict=True)]
        expectations[f"{name}u"] = [x or nan for x, nan in zip(holds, unordered, strict=True)]
    for name, expected in expectations.items():
        assert evaluate(f"setp.{name}.{type} p, a, b; selp.u32 d, 1, 0, p", np.uint32, a, b).tolist() == expected
        assert (-evaluate(f"set.{name}.s32.{type} d, a, b", np.int32, a, b)).tolist() == expected


@pytest.mark.parametrize("type", ["f32", "f64"])
def test_classes(type):
    x = np.array([0, -3, -INF, INF, NAN], DTYPES[type])
    classes = {"finite": np.isfinite(x), "infinite": np.isinf(x), "notanumber": np.isnan(x), "number": ~np.isnan(x)}
    for kind, expected in classes.items():
        np.testing.assert_array_equal(evaluate(f"testp.{kind}.{type} p, a; selp.u32 d, 1, 0, p", np.int32, x), expected)


@pytest.mark.parametrize("type", ["f16", "bf16"])
def test_pairs_are_two_singles(type):
    a, b, c = (finite_samples(type, 256, seed) for seed in range(3))
    for text in ("fma.rn.{0} d, a, b, c", "max.NaN.{0} d, a, b", "neg.{0} d, a", "set.lt.{0}.{0} d, a, b"):
        pairs = evaluate(text.format(f"{type}x2"), np.uint32, *(each.view(np.uint32) for each in (a, b, c)))
        np.testing.assert_array_equal(pairs.view(np.uint16), evaluate(text.format(type), np.uint16, a, b, c))
    text = f"setp.lt.{type}x2 p|q, a, b; selp.u32 d, 1, 0, p; @q add.u32 d, d, 0x10000"
    np.testing.assert_array_equal(
        evaluate(text, np.uint32, a.view(np.uint32), b.view(np.uint32)).view(np.uint16), a < b
    )

    wide = np.random.default_rng(0).normal(size=256).astype(np.float32)
    for relu, expected in {"": wide, ".relu": np.maximum(wide, 0)}.items():
        pairs = evaluate(f"cvt.rn{relu}.{type}x2.f32 d, a, b", np.uint32, wide[1::2], wide[::2])
        assert_same_bits(pairs.view(DTYPES[type]), expected.astype(DTYPES[type]))


def test_a_directed_rounding_does_not_outlive_its_instruction():
    one, little = np.ones(1, np.float32), np.full(1, 2.0**-30, np.float32)
    assert evaluate("add.rp.f32 d, a, b; add.f32 d, d, b", np.float32, one, little)[0] == 1 + 2.0**-23
    assert (one + little)[0] == 1
