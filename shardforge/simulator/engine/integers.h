// Integer arithmetic, logic and bit fields. The engine is built with wrapping signed overflow.
#pragma once

#include "operations.h"

// What depends neither on signs nor on the high bits; 16-bit instructions use the 32-bit operations.
template <class T> void define_modular() {
  define<T>("mov", [](T a) { return a; });
  define<T>("selp", [](T a, T b, u32 first) { return first ? a : b; });
  define<T>("add", [](T a, T b) { return a + b; });
  define<T>("sub", [](T a, T b) { return a - b; });
  define<T>("neg", [](T a) { return -a; });
  define<T>("mul.lo", [](T a, T b) { return a * b; });
  define<T>("mad.lo", [](T a, T b, T c) { return a * b + c; });
  define<T>("and", [](T a, T b) { return a & b; });
  define<T>("or", [](T a, T b) { return a | b; });
  define<T>("xor", [](T a, T b) { return a ^ b; });
  define<T>("not", [](T a) { return ~a; });
  define<T>("shl", [](T a, u32 shift) { return shift < BITS<T> ? a << shift : 0; });

  define<T>("addc", [](T a, T b, u32 carry) { return a + b + carry; });
  define<T>("subc", [](T a, T b, u32 borrow) { return a - b - borrow; });
  define<T>("addc.carry", [](T a, T b, u32 carry) { return carry ? a >= ~b : a > ~b; });
  define<T>("subc.carry", [](T a, T b, u32 borrow) { return borrow ? a <= b : a < b; });
}

template <class T, class Wide> void define_ordered() {
  define<T>("eq", [](T a, T b) { return a == b; });
  define<T>("ne", [](T a, T b) { return a != b; });
  define<T>("lt", [](T a, T b) { return a < b; });
  define<T>("le", [](T a, T b) { return a <= b; });
  define<T>("min", [](T a, T b) { return min(a, b); });
  define<T>("max", [](T a, T b) { return max(a, b); });
  define<T>("shr", [](T a, u32 shift) -> T { return shift < BITS<T> ? a >> shift : -T(a < 0); });
  define<T>("mul.hi", [](T a, T b) -> T { return Wide(a) * b >> BITS<T>; });
  // Dividing by zero gives an unspecified value, and no fault.
  define<T>("div", [](T a, T b) -> T { return b == 0 ? -1 : SIGNED<T> && b == T(-1) ? -a : a / b; });
  define<T>("rem", [](T a, T b) -> T { return b == 0 ? -1 : SIGNED<T> && b == T(-1) ? 0 : a % b; });
  if constexpr (SIGNED<T>) define<T>("abs", [](T a) -> T { return a < 0 ? -a : a; });
  if constexpr (BITS<T> < 64) define<T>("mul.wide", [](T a, T b) { return Wide(a) * b; });
}

template <class T> T low_bits(u32 length) { return length < BITS<T> ? (T(1) << length) - 1 : ~T(0); }

template <class T, class Signed> void define_bit_fields() {
  define<T>("popc", [](T a) -> u32 { return __builtin_popcountg(a); });
  define<T>("clz", [](T a) -> u32 { return __builtin_clzg(a, int(BITS<T>)); });
  define<T>("brev", [](T a) -> T { return __builtin_bitreverse64(a) >> (64 - BITS<T>); });
  // Of a position and a length, only the low byte counts.
  define<T>("bfi", [](T field, T base, u8 position, u8 length) {
    if (position >= BITS<T>) return base;
    T mask = low_bits<T>(length) << position;
    return (base & ~mask) | (field << position & mask);
  });
  define<T>("bfe", [](T a, u8 position, u8 length) {
    return position < BITS<T> ? a >> position & low_bits<T>(length) : 0;
  });
  define<Signed>("bfe", [](Signed a, u8 position, u8 length) -> Signed {
    if (length == 0) return 0;
    u32 unused = BITS<T> - min<u32>(length, BITS<T>);
    return a >> min<u32>(position, BITS<T> - 1) << unused >> unused;
  });
}

inline u64 joined(u32 low, u32 high) { return u64(high) << 32 | low; }

inline void define_integers() {
  define_modular<u32>();
  define_modular<u64>();
  define_ordered<u16, u32>();
  define_ordered<s16, s32>();
  define_ordered<u32, u64>();
  define_ordered<s32, s64>();
  define_ordered<u64, unsigned __int128>();
  define_ordered<s64, __int128>();
  define_bit_fields<u32, s32>();
  define_bit_fields<u64, s64>();

  define("join.u16", [](u16 low, u16 high) { return u32(high) << 16 | low; });
  define("join.u32", [](u32 low, u32 high) { return joined(low, high); });
  define("shf.l", [](u32 low, u32 high, u32 shift) -> u32 { return joined(low, high) << min(shift, 32u) >> 32; });
  define("shf.r", [](u32 low, u32 high, u32 shift) -> u32 { return joined(low, high) >> min(shift, 32u); });
  define("prmt", [](u32 low, u32 high, u32 selectors) {
    u32 result = 0;
#pragma unroll
    for (u32 place = 0; place < 4; place++, selectors >>= 4) {
      u32 byte = (selectors & 4 ? high : low) >> 8 * (selectors & 3) & 0xff;
      result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << 8 * place;
    }
    return result;
  });
  define("lop3", [](u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
#pragma unroll
    for (u32 row = 0; row < 8; row++)
      result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c) & -(table >> row & 1);
    return result;
  });
}
