// Floating-point arithmetic, on the host's IEEE 754 unit. An instruction with a directed rounding is decoded into
// three operations: one sets the host's rounding, and one puts it back.
#pragma once

#include "operations.h"

template <class T> T fma(T a, T b, T c) { return __builtin_elementwise_fma(a, b, c); }
template <class T> T magnitude(T a) { return __builtin_elementwise_abs(a); }
template <class T> T with_sign(T a, T sign) { return __builtin_elementwise_copysign(a, sign); }
template <class T> bool is_negative(T a) { return with_sign<T>(1, a) < 0; }

inline f32 flushed(f32 a) { return magnitude(a) < 0x1p-126f ? with_sign(0.0f, a) : a; }
inline f64 flushed(f64 a) { return magnitude(a) < 0x1p-1022 ? with_sign(0.0, a) : a; }

// A NaN loses to a number, and -0 is below +0.
template <class T> T minimum(T a, T b) { return b != b || a < b || (a == b && is_negative(a)) ? a : b; }
template <class T> T maximum(T a, T b) { return b != b || a > b || (a == b && is_negative(b)) ? a : b; }

// a * b + c, for factors whose product is exact. An inexact sum is given an odd last bit, so that rounding it again
// to a narrower type is as good as rounding once.
inline f64 fma_to_odd(f64 a, f64 b, f64 c) {
  f64 product = a * b, sum = product + c, part = sum - product;
  f64 error = (product - (sum - part)) + (c - part);
  if (!(magnitude(error) > 0)) return sum;
  return bit_cast<f64>((bit_cast<u64>(sum) - (is_negative(error) != is_negative(sum))) | 1);
}

// The float64 approximations that start Newton's iterations read and write only the high word.
inline f64 on_high_word(f64 a, auto function) {
  constexpr u64 HIGH = ~u64(0) << 32;
  f64 result = flushed(function(flushed(bit_cast<f64>(bit_cast<u64>(a) & HIGH))));
  return bit_cast<f64>((a != a || result != result ? GREATEST<s64> : bit_cast<u64>(result)) & HIGH);
}

template <class T> void define_arithmetic() {
  define<T>("add", [](T a, T b) { return a + b; });
  define<T>("sub", [](T a, T b) { return a - b; });
  define<T>("mul", [](T a, T b) { return a * b; });
  define<T>("div", [](T a, T b) { return a / b; });
  define<T>("fma", [](T a, T b, T c) { return fma(a, b, c); });
  define<T>("rcp", [](T a) { return 1 / a; });
  define<T>("sqrt", [](T a) { return __builtin_elementwise_sqrt(a); });
  define<T>("neg", [](T a) { return -a; });
  define<T>("abs", [](T a) { return magnitude(a); });
  define<T>("min", [](T a, T b) { return minimum(a, b); });
  define<T>("max", [](T a, T b) { return maximum(a, b); });
  define<T>("min.NaN", [](T a, T b) { return a != a || b != b ? a + b : minimum(a, b); });
  define<T>("max.NaN", [](T a, T b) { return a != a || b != b ? a + b : maximum(a, b); });

  define<T>("sat", [](T a) { return a > 0 ? min<T>(a, 1) : 0; });
  define<T>("relu", [](T a) { return a <= 0 ? 0 : a; });
  define<T>("rni", [](T a) { return __builtin_elementwise_rint(a); });
  define<T>("rzi", [](T a) { return __builtin_elementwise_trunc(a); });
  define<T>("rmi", [](T a) { return __builtin_elementwise_floor(a); });
  define<T>("rpi", [](T a) { return __builtin_elementwise_ceil(a); });

  define<T>("eq", [](T a, T b) { return a == b; });
  define<T>("ne", [](T a, T b) { return a < b || a > b; });
  define<T>("lt", [](T a, T b) { return a < b; });
  define<T>("le", [](T a, T b) { return a <= b; });
  define<T>("equ", [](T a, T b) { return !(a < b || a > b); });
  define<T>("neu", [](T a, T b) { return a != b; });
  define<T>("ltu", [](T a, T b) { return !(a >= b); });
  define<T>("leu", [](T a, T b) { return !(a > b); });
  define<T>("num", [](T a, T b) { return a == a && b == b; });
  define<T>("nan", [](T a, T b) { return a != a || b != b; });

  // PTX only bounds the errors of approximations. These are more accurate than a GPU's.
  define<T>("rsqrt", [](T a) -> T { return 1 / __builtin_sqrt(a); });
  define<T>("ex2", [](T a) -> T { return __builtin_exp2(a); });
  define<T>("tanh", [](T a) -> T { return __builtin_tanh(a); });
}

inline void define_floats() {
  define_arithmetic<f32>();
  define_arithmetic<f64>();
  define("ftz.f32", [](f32 a) { return flushed(a); });
  define("fma.odd.f64", [](f64 a, f64 b, f64 c) { return fma_to_odd(a, b, c); });
  define("lg2.f32", [](f32 a) -> f32 { return __builtin_log2(a); });
  define("sin.f32", [](f32 a) -> f32 { return __builtin_sin(a); });
  define("cos.f32", [](f32 a) -> f32 { return __builtin_cos(a); });
  define("div.approx.f32", [](f32 a, f32 b) { return magnitude(b) > 0x1p126f ? a * with_sign(0.0f, b) : a / b; });
  define("rcp.high.f64", [](f64 a) { return on_high_word(a, [](f64 x) { return 1 / x; }); });
  define("rsqrt.high.f64", [](f64 a) { return on_high_word(a, [](f64 x) { return 1 / __builtin_sqrt(x); }); });

  define_operation("round.rz", [](Warp &, Operands, Mask) { __builtin_set_flt_rounds(0); });
  define_operation("round.rn", [](Warp &, Operands, Mask) { __builtin_set_flt_rounds(1); });
  define_operation("round.rp", [](Warp &, Operands, Mask) { __builtin_set_flt_rounds(2); });
  define_operation("round.rm", [](Warp &, Operands, Mask) { __builtin_set_flt_rounds(3); });
}
