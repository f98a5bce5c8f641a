// Loads, stores and atomics. Their first operands are a space and an address.
#pragma once

#include "conversions.h"
#include "counters.h"
#include "global_hazards.h"
#include "shared_hazards.h"

// Counts an access that has been located, and looks for hazards.
inline void observe(const Access &access, Mask harmless = 0) {
  if (access.space == GLOBAL) count_global(access), watch_global(access, harmless);
  if (access.space == SHARED) count_shared(access), watch_shared(access);
}

// After the address come an intent, a count, and a row for each element. A 64-bit value is two elements.
template <class T> void load(Warp &warp, Operands operands, Mask lanes) {
  u32 length = operands[4];
  Access access(warp, Space(operands[0]), operands + 1, Intent(operands[3]), length * sizeof(T), lanes);
  access.for_each_space([&] {
    access.locate();
    observe(access);
    for (u32 element = 0; element < length; element++) {
      Row &target = warp.registers[operands[5 + element]];
      for (u32 lane : each(access.lanes)) target[lane] = read<T>(access.bytes[lane] + element * sizeof(T));
    }
  });
}

template <class T> void store(Warp &warp, Operands operands, Mask lanes) {
  u32 length = operands[4];
  Access access(warp, Space(operands[0]), operands + 1, Intent(operands[3]), length * sizeof(T), lanes);
  access.for_each_space([&] {
    access.locate();
    Mask changed = 0;
    for (u32 element = 0; element < length; element++) {
      const Row &source = warp[operands[5 + element]];
      for (u32 lane : each(access.lanes)) {
        u8 *bytes = access.bytes[lane] + element * sizeof(T);
        changed |= Mask(read<T>(bytes) != T(source[lane])) << lane;
        write<T>(bytes, source[lane]);
      }
    }
    observe(access, ~changed);
  });
}

template <class T> struct Update {
  T old, b, c;
  Space space;
};

// After the address come the target, which gets the old value, and two sources.
template <class T, class Function> void define_atomic(const char *name, Function) {
  define_operation(name, SUFFIX<T>, [](Warp &warp, Operands operands, Mask lanes) {
    Access access(warp, Space(operands[0]), operands + 1, UPDATE, sizeof(T), lanes);
    Result<T> result = {};
    access.for_each_space([&] {
      if (access.space == LOCAL) fail(OUT_OF_BOUNDS, access.site(first(access.lanes)), "an atomic on local memory");
      access.locate();
      observe(access);
      for (u32 lane : each(access.lanes)) {
        T old = read<T>(access.bytes[lane]);
        T b = value_in<T>(&warp[operands[4]], lane), c = value_in<T>(&warp[operands[5]], lane);
        write<T>(access.bytes[lane], Function()(Update<T>{old, b, c, access.space}));
        result.set(lane, old);
      }
    });
    result.commit(warp, operands[3], lanes);
  });
}

template <class T, class Signed> void define_integer_atomics() {
  define_atomic<T>("atom.add", [](auto u) { return u.old + u.b; });
  define_atomic<T>("atom.and", [](auto u) { return u.old & u.b; });
  define_atomic<T>("atom.or", [](auto u) { return u.old | u.b; });
  define_atomic<T>("atom.xor", [](auto u) { return u.old ^ u.b; });
  define_atomic<T>("atom.exch", [](auto u) { return u.b; });
  define_atomic<T>("atom.cas", [](auto u) { return u.old == u.b ? u.c : u.old; });
  define_atomic<T>("atom.min", [](auto u) { return min(u.old, u.b); });
  define_atomic<T>("atom.max", [](auto u) { return max(u.old, u.b); });
  define_atomic<Signed>("atom.min", [](auto u) { return min(u.old, u.b); });
  define_atomic<Signed>("atom.max", [](auto u) { return max(u.old, u.b); });
}

inline u16 add_float16(u16 a, u16 b) { return Float16::narrow(f64(Float16::widen(a)) + Float16::widen(b)); }

inline void define_memory() {
  define_operation("ld.u8", load<u8>);
  define_operation("ld.s8", load<s8>);
  define_operation("ld.u16", load<u16>);
  define_operation("ld.s16", load<s16>);
  define_operation("ld.u32", load<u32>);
  define_operation("st.u8", store<u8>);
  define_operation("st.u16", store<u16>);
  define_operation("st.u32", store<u32>);
  define_operation("fence", [](Warp &warp, Operands, Mask) { warp.launch->fenced = true; });

  define_integer_atomics<u32, s32>();
  define_integer_atomics<u64, s64>();
  define_atomic<u16>("atom.cas", [](auto u) { return u.old == u.b ? u.c : u.old; });
  define_atomic<u32>("atom.inc", [](auto u) { return u.old >= u.b ? 0 : u.old + 1; });
  define_atomic<u32>("atom.dec", [](auto u) { return u.old == 0 || u.old > u.b ? u.b : u.old - 1; });
  // Floats travel as bits, so that the old value comes back exactly.
  define_atomic<u16>("atom.add.f16", [](auto u) { return add_float16(u.old, u.b); });
  define_atomic<u32>("atom.add.f16x2", [](auto u) {
    return u32(add_float16(u.old >> 16, u.b >> 16)) << 16 | add_float16(u.old, u.b);
  });
  define_atomic<u32>("atom.add.f32", [](auto u) {
    f32 old = bit_cast<f32>(u.old), b = bit_cast<f32>(u.b);
    return bits_of(u.space == GLOBAL ? flushed(flushed(old) + flushed(b)) : old + b);
  });
  define_atomic<u64>("atom.add.f64", [](auto u) { return bits_of(bit_cast<f64>(u.old) + bit_cast<f64>(u.b)); });
}
