"""Integer instructions, against the definitions of the PTX manual in Python's unbounded integers."""

import itertools
import operator
import random

import numpy as np
import pytest

from tests.simulator.assembly import evaluate

TYPES = "u16 s16 u32 s32 u64 s64".split()
AMOUNTS = [0, 1, 5, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 259, 2**32 - 1]


def dtype_of(type):
    return np.dtype(f"{'i' if type[0] == 's' else 'u'}{int(type[1:]) // 8}")


def wrapped(value, type):
    bits = int(type[1:])
    bias = 1 << bits - 1 if type[0] == "s" else 0
    return (value + bias) % (1 << bits) - bias


def awkward(type):
    bits, chance = int(type[1:]), random.Random(type)
    edges = [0, 1, 2, 7, -1, -2, -7, 200, 1 << bits - 1, (1 << bits - 1) - 1, 1 << bits // 2]
    return [wrapped(value, type) for value in edges + [chance.getrandbits(bits) for _ in range(5)]]


def check(text, result, types, reference, *, where=lambda *_: True):
    """Tries all combinations of awkward values. The type `n` is a count of bits."""
    cases = [case for case in itertools.product(*(AMOUNTS if t == "n" else awkward(t) for t in types)) if where(*case)]
    cases = random.Random(0).sample(cases, min(len(cases), 4096))
    columns = zip(zip(*cases, strict=True), types, strict=True)
    actual = evaluate(text, dtype_of(result), *(np.array(c, dtype_of("u32" if t == "n" else t)) for c, t in columns))
    for case, value in zip(cases, actual.tolist(), strict=True):
        assert value == wrapped(int(reference(*case)), result), (text, case)


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def from_bits(bits):
    return sum(bit << place for place, bit in enumerate(bits))


@pytest.mark.parametrize("type", TYPES)
def test_arithmetic(type):
    bits, pair = int(type[1:]), [type, type]
    simple = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max}
    for name, reference in {**simple, "mul.hi": lambda a, b: a * b >> bits}.items():
        check(f"{name}.{type} d, a, b", type, pair, reference)
    check(f"div.{type} d, a, b", type, pair, quotient, where=lambda a, b: b)
    check(f"rem.{type} d, a, b", type, pair, lambda a, b: a - b * quotient(a, b), where=lambda a, b: b)
    check(f"mad.lo.{type} d, a, b, c", type, [type] * 3, lambda a, b, c: a * b + c)
    check(f"mad.hi.{type} d, a, b, c", type, [type] * 3, lambda a, b, c: (a * b >> bits) + c)
    if bits < 64:
        wide = f"{type[0]}{2 * bits}"
        check(f"mul.wide.{type} d, a, b", wide, pair, operator.mul)
        check(f"mad.wide.{type} d, a, b, c", wide, [*pair, wide], lambda a, b, c: a * b + c)
    if type[0] == "s":
        check(f"abs.{type} d, a", type, [type], abs)
        check(f"neg.{type} d, a", type, [type], operator.neg)


@pytest.mark.parametrize("type", TYPES)
def test_dividing_by_zero_does_not_end_the_process(type):
    check(f"div.{type} d, a, 0", type, [type], lambda a: -1)
    check(f"rem.{type} d, a, 0", type, [type], lambda a: -1)


@pytest.mark.parametrize("type", TYPES)
def test_logic_shifts_and_comparisons(type):
    untyped = f"b{type[1:]}"
    for name, reference in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
        check(f"{name}.{untyped} d, a, b", type, [type, type], reference)
    check(f"not.{untyped} d, a", type, [type], operator.invert)
    check(f"shl.{untyped} d, a, b", type, [type, "n"], lambda a, b: a << min(b, 64))
    check(f"shr.{type} d, a, b", type, [type, "n"], operator.rshift)
    for name in "eq ne lt le gt ge".split():
        check(f"setp.{name}.{type} p, a, b; selp.u32 d, 1, 0, p", "u32", [type, type], getattr(operator, name))


def test_a_narrow_result_hides_the_bits_above_it():
    check("add.u16 a, a, b; shr.u16 d, a, 1", "u16", ["u16"] * 2, lambda a, b: (a + b) % 65536 >> 1)
    check("not.b16 a, a; setp.eq.b16 p, a, b; selp.u16 d, 1, 0, p", "u16", ["u16"] * 2, lambda a, b: a + b == 65535)


def test_predicates():
    text = "setp.lt.s32 p, a, 0; @p setp.hi.and.u32 p|q, a, b, !p; @!p mov.u32 d, 7; @p mov.u32 d, 9"
    check(text, "u32", ["s32", "u32"], lambda a, b: 7)
    text = "setp.lt.s32 p, a, 0; setp.hi.xor.u32 p|q, a, b, !p; selp.u32 d, 2, 0, p; @q add.u32 d, d, 1"
    check(text, "u32", ["s32", "u32"], lambda a, b: 2 if (a % 2**32 > b) != (a >= 0) else 1)
    check("mov.pred p, -1; not.pred q, p; selp.u32 d, 1, a, q", "u32", ["u32"], lambda a: a)


@pytest.mark.parametrize("bits", [32, 64])
def test_bit_fields(bits):
    unsigned, signed, untyped = f"u{bits}", f"s{bits}", f"b{bits}"

    def extract(a, position, length, is_signed):
        position, length = position % 256, length % 256
        sign = is_signed and length and a >> min(position + length - 1, bits - 1) & 1
        return from_bits(a >> position + i & 1 if i < length and position + i < bits else sign for i in range(bits))

    def insert(a, b, position, length):
        start = position % 256
        return from_bits((a >> i - start if start <= i < start + length % 256 else b >> i) & 1 for i in range(bits))

    check(f"bfe.{unsigned} d, a, b, c", unsigned, [unsigned, "n", "n"], lambda *case: extract(*case, False))
    check(f"bfe.{signed} d, a, b, c", signed, [signed, "n", "n"], lambda *case: extract(*case, True))
    check(f"bfi.{untyped} d, a, b, c, e", unsigned, [unsigned, unsigned, "n", "n"], insert)
    check(f"popc.{untyped} d, a", "u32", [unsigned], int.bit_count)
    check(f"clz.{untyped} d, a", "u32", [unsigned], lambda a: bits - a.bit_length())
    check(f"bfind.{unsigned} d, a", "u32", [unsigned], lambda a: a.bit_length() - 1)
    check(f"bfind.shiftamt.{unsigned} d, a", "u32", [unsigned], lambda a: bits - a.bit_length() if a else -1)
    check(f"brev.{untyped} d, a", unsigned, [unsigned], lambda a: int(f"{a:0{bits}b}"[::-1], 2))


@pytest.mark.parametrize("left", ["u32", "s32"])
@pytest.mark.parametrize("right", ["u32", "s32"])
def test_dot_products(left, right):
    def fields(word, type, size):
        return np.array([word % 2**32], "<u4").view(f"<{'i' if type == 's32' else 'u'}{size}").tolist()

    for name, size, first in (("dp4a", 1, 0), ("dp2a.lo", 2, 0), ("dp2a.hi", 2, 2)):

        def dot(a, b, c, size=size, first=first):
            return c + sum(x * y for x, y in zip(fields(a, left, size), fields(b, right, 1)[first:], strict=False))

        check(f"{name}.{left}.{right} d, a, b, c", "u32", [left, right, "u32"], dot)


def test_permutes_and_funnels():
    def permute(a, b, selectors):
        source = (b << 32 | a).to_bytes(8, "little")
        nibbles = [selectors >> 4 * place & 15 for place in range(4)]
        return int.from_bytes([source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles], "little")

    check("prmt.b32 d, a, b, c", "u32", ["u32"] * 3, permute)
    check(f"lop3.b32 d, a, b, c, {0xF0 & 0xCC | ~0xAA & 0xFF}", "u32", ["u32"] * 3, lambda a, b, c: a & b | ~c)
    for mode, amount in {"wrap": lambda n: n % 32, "clamp": lambda n: min(n, 32)}.items():
        types = ["u32", "u32", "n"]
        check(f"shf.l.{mode}.b32 d, a, b, c", "u32", types, lambda a, b, n, f=amount: (b << 32 | a) << f(n) >> 32)
        check(f"shf.r.{mode}.b32 d, a, b, c", "u32", types, lambda a, b, n, f=amount: (b << 32 | a) >> f(n))


@pytest.mark.parametrize(
    ("chain", "reference"),
    [
        ("add.cc.u32 w, w, y; addc.u32 x, x, z", operator.add),
        ("sub.cc.u32 w, w, y; subc.u32 x, x, z", operator.sub),
        ("add.cc.u32 w, w, y; addc.cc.u32 x, x, z; addc.u32 w, 0, 0; mov.u32 x, 0", lambda a, b: a + b >> 64),
        ("sub.cc.u32 w, w, y; subc.cc.u32 x, x, z; subc.u32 w, 0, 0; mov.u32 x, w", lambda a, b: a - b >> 64),
        ("mad.lo.cc.u32 w, y, z, w; madc.hi.u32 x, y, z, x", lambda a, b: a + (b >> 32) * (b % 2**32)),
    ],
)
def test_carry_chains(chain, reference):
    text = f".reg .b32 w, x, y, z; mov.b64 {{w, x}}, a; mov.b64 {{y, z}}, b; {chain}; mov.b64 d, {{w, x}}"
    check(text, "u64", ["u64", "u64"], reference)


def test_packing():
    text = ".reg .b16 h<4>; mov.b64 {h0, h1, _, h3}, a; mov.b64 d, {h3, 5, h0, h1}"
    check(text, "u64", ["u64"], lambda a: a >> 48 | 5 << 16 | a << 32)
    check(".reg .b16 l, h; mov.b32 {l, h}, a; mov.b32 d, {h, l}", "u32", ["u32"], lambda a: a >> 16 | a << 16)


@pytest.mark.parametrize("to", ["u8", "s8", *TYPES])
@pytest.mark.parametrize("of", ["u8", "s8", *TYPES])
def test_conversions(to, of):
    limits = np.iinfo(dtype_of(to))
    check(f"cvt.{to}.{of} d, a", to, [of], lambda a: a)
    check(f"cvt.sat.{to}.{of} d, a", to, [of], lambda a: min(max(a, limits.min), limits.max))
    check(f"cvt.{to}.{of} d, a", "s64", ["u64"], lambda a: wrapped(wrapped(a, of), to))
