"""The float32 functions that models spend their time in, as inline vector code.

The coefficients are minimax fits of the relative error over the stated ranges. docs/numerics.md gives the error of the
evaluated functions, and the tests hold them to it.
"""

import math
from collections.abc import Sequence

from compiler.ir.arithmetic import clamp, polynomial
from compiler.ir.dtypes import DType
from compiler.ir.scalar import Expr, apply, bitcast, cast, const, equal, select

_F32, _I32 = DType.FLOAT32, DType.INT32

# log(2) in two parts. The first has so few bits that its product with any exponent is exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = math.log(2) - _LOG2_HIGH

# (exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2
_EXP = (0.49999994, 0.16666521, 0.04166839, 0.008368735, 0.0013814559)
# (exp(r) - 1) / r, with a term fewer
_DECAY = (0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290315)
# (log(1 + f) - f + f**2 / 2) / f**3, for 1 + f between sqrt(1/2) and sqrt(2)
_LOG = (0.3333333, -0.2500082, 0.20001227, -0.16623357, 0.14201757, -0.13160183, 0.12761576, -0.07634497)
# tanh(x) / x and erf(x) / x as ratios of polynomials in x**2, up to where each function rounds to 1
_TANH = (
    (1.0, 0.1337972, 0.0034940366, 2.0583513e-05, 1.3319113e-08),
    (1.0, 0.46713036, 0.025871081, 0.00032830963, 7.762037e-07),
)
_TANH_SATURATES = 9.02
_ERF = (
    (1.1283791, 0.19040695, 0.052748796, 0.0037656396, 0.0002848835, 2.0500872e-06),
    (1.0, 0.5020765, 0.11410932, 0.014969261, 0.0011625416, 3.8091755e-05),
)
_ERF_SATURATES = 3.92


def exp(x: Expr) -> Expr:
    """A result below the smallest normal number is zero, since denormals would slow whatever reads it."""
    # Adding 1.5 * 2**23 rounds to an integer, and leaves it in the low bits.
    shifter = 1.5 * 2**23
    shifted = apply("fma", x, 1 / math.log(2), shifter)
    n = shifted - shifter
    r = apply("fma", n, -_LOG2_LOW, apply("fma", n, -_LOG2_HIGH, x))
    scaled = bitcast(bitcast(polynomial(r, (1, 1, *_EXP)), _I32) + (bitcast(shifted, _I32) << 23), _F32)
    # Past the upper end the sum is infinite, and for NaN it is NaN.
    return select(x < -87.33654, 0, select(x <= 88.72283, scaled, x + math.inf))


def decay(x: Expr) -> Expr:
    """Nothing overflows, and log(2) in one part errs only where the result is tiny. It needs a true `fma`."""
    shifter = 1.5 * 2**23 + 127  # with the bias of an exponent
    shifted = apply("fma", x, 1 / math.log(2), shifter)
    r = apply("fma", shifted - shifter, -math.log(2), x)
    return select(x < -87.33654, 0, polynomial(r, (1, *_DECAY)) * bitcast(bitcast(shifted, _I32) << 23, _F32))


def log(x: Expr) -> Expr:
    is_denormal = x < 2**-126
    bits = bitcast(select(is_denormal, x * 2**23, x), _I32)
    # Counting the exponent from sqrt(1/2) puts the mantissa around 1.
    exponent = (bits - 0x3F3504F3) >> 23
    f = bitcast(bits - (exponent << 23), _F32) - 1
    n = cast(exponent, _F32) - select(is_denormal, const(23, _F32), 0)
    small = apply("fma", f * f, polynomial(f, (-0.5, *_LOG)), n * _LOG2_LOW)
    result = apply("fma", n, _LOG2_HIGH, f + small)
    return select(x > 0, select(x < math.inf, result, x), select(equal(x, 0), const(-math.inf, _F32), math.nan))


def _odd_sigmoid(x: Expr, fraction: tuple[Sequence[float], Sequence[float]], saturates: float) -> Expr:
    """A function that rises from -1 to 1. It is exactly that at the ends, and never beyond."""
    square = x * x
    ratio = x * (polynomial(square, fraction[0]) / polynomial(square, fraction[1]))
    return clamp(select(square < saturates**2, ratio, x), -1, 1)


def tanh(x: Expr) -> Expr:
    return _odd_sigmoid(x, _TANH, _TANH_SATURATES)


def erf(x: Expr) -> Expr:
    return _odd_sigmoid(x, _ERF, _ERF_SATURATES)


APPROXIMATIONS = {"exp": exp, "decay": decay, "log": log, "tanh": tanh, "erf": erf}
