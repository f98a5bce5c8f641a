// The table of operations, which Python finds by name, and the means to define one by what it does in a single lane.
#pragma once

#include "state.h"

using Operands = const s32 *;
using Operation = void (*)(Warp &, Operands, Mask lanes);

constexpr u32 MOST_OPERATIONS = 512;
inline Operation operations[MOST_OPERATIONS];
inline char operation_names[MOST_OPERATIONS][32];
inline u32 operation_count;

[[gnu::noinline]] inline void define_operation(const char *name, const char *suffix, Operation operation) {
  if (operation_count == MOST_OPERATIONS) __builtin_trap();
  snprintf(operation_names[operation_count], sizeof *operation_names, "%s%s", name, suffix);
  operations[operation_count++] = operation;
}

inline void define_operation(const char *name, Operation operation) { define_operation(name, "", operation); }

template <class T> constexpr const char *SUFFIX = "";
template <> constexpr const char *SUFFIX<u8> = ".u8";
template <> constexpr const char *SUFFIX<u16> = ".u16";
template <> constexpr const char *SUFFIX<u32> = ".u32";
template <> constexpr const char *SUFFIX<u64> = ".u64";
template <> constexpr const char *SUFFIX<s8> = ".s8";
template <> constexpr const char *SUFFIX<s16> = ".s16";
template <> constexpr const char *SUFFIX<s32> = ".s32";
template <> constexpr const char *SUFFIX<s64> = ".s64";
template <> constexpr const char *SUFFIX<f32> = ".f32";
template <> constexpr const char *SUFFIX<f64> = ".f64";

template <class T> [[gnu::always_inline]] T value_in(const Row *rows, u32 lane) {
  if constexpr (sizeof(T) == 8) return bit_cast<T>(u64(rows[1][lane]) << 32 | rows[0][lane]);
  else if constexpr (sizeof(T) == 4) return bit_cast<T>(rows[0][lane]);
  else return T(rows[0][lane]);
}

// A signed value is extended. Every NaN that float32 arithmetic gives is the canonical one.
inline u64 bits_of(auto value) { return value; }
inline u64 bits_of(f32 value) { return value != value ? 0x7fffffff : bit_cast<u32>(value); }
inline u64 bits_of(f64 value) { return bit_cast<u64>(value); }

// Collects a result apart from the registers, since an instruction may overwrite its own sources.
template <class T> struct Result {
  static constexpr u32 ROWS = sizeof(T) == 8 ? 2 : 1;
  Row rows[ROWS];

  [[gnu::always_inline]] void set(u32 lane, T value) {
    rows[0][lane] = bits_of(value);
    if constexpr (ROWS == 2) rows[1][lane] = bits_of(value) >> 32;
  }

  [[gnu::always_inline]] void commit(Warp &warp, s32 target, Mask lanes) const {
    warp.registers[target].assign(rows[0], lanes);
    if constexpr (ROWS == 2) warp.registers[target + 1].assign(rows[1], lanes);
  }
};

template <class, u32... I> struct Indices {};

// The operands are the target, then the sources. All 32 lanes are computed, so that the loop becomes vector code:
// `Function` must accept any bits.
template <class Function, class R, class... Sources, u32... I>
Operation lanewise(R (Function::*)(Sources...) const, Indices<u32, I...>) {
  return [](Warp &warp, Operands operands, Mask lanes) {
    const Row *sources[] = {&warp[operands[1 + I]]...};
    Result<R> result;
    for (u32 lane = 0; lane < LANES; lane++) result.set(lane, Function()(value_in<Sources>(sources[I], lane)...));
    result.commit(warp, operands[0], lanes);
  };
}

template <class Function, class R, class... Sources> Operation lanewise(R (Function::*call)(Sources...) const) {
  return lanewise(call, __make_integer_seq<Indices, u32, sizeof...(Sources)>());
}

// `define<s32>("min", [](s32 a, s32 b) { ... })` is the operation "min.s32".
template <class T = void, class Function> void define(const char *name, Function) {
  define_operation(name, SUFFIX<T>, lanewise(&Function::operator()));
}
