// Tensor cores. A fragment is an 8x8 matrix of 16-bit elements in one row of registers: lane 4i + j holds the elements
// 2j and 2j + 1 of its row i. So the bytes of the row of registers are just the matrix, in row-major order.
#pragma once

#include "memory.h"

using Fragment = u16 __attribute__((ext_vector_type(64)));

inline Fragment transposed(Fragment matrix) {
  return [&]<u32... I>(Indices<u32, I...>) {
    return __builtin_shufflevector(matrix, matrix, (I % 8 * 8 + I / 8)...);
  }(__make_integer_seq<Indices, u32, 64>());
}

inline void require_whole_warp(const Warp &warp, Mask lanes) {
  if (lanes != ALL) fail(DIVERGENCE, {warp, first(lanes)}, "this needs 32 lanes, and the warp has %u", count(lanes));
}

// Operands: a shared address, a count of fragments, and a target for each. Eight lanes address the rows of each one.
template <bool TRANSPOSED> void load_matrices(Warp &warp, Operands operands, Mask lanes) {
  require_whole_warp(warp, lanes);
  u32 fragments = operands[2];
  Access access(warp, SHARED, operands, READ, 16, ALL >> (LANES - 8 * fragments));
  access.locate();
  count_shared(access);
  for (u32 lane : each(access.lanes)) watch_shared(access, lane, ALL);
  for (u32 index = 0; index < fragments; index++) {
    u8 rows[8][16];
    for (u32 row = 0; row < 8; row++) __builtin_memcpy(rows[row], access.bytes[8 * index + row], 16);
    Fragment matrix = read<Fragment>(*rows);
    warp.registers[operands[3 + index]] = bit_cast<Row>(TRANSPOSED ? transposed(matrix) : matrix);
  }
}

using Line = f32 __attribute__((ext_vector_type(8)));

union Tile {
  f32 elements[64];
  Line lines[8];
};

template <class Half> [[gnu::always_inline]] Tile widened(Fragment matrix) {
  u16 halves[64];
  __builtin_memcpy(halves, &matrix, sizeof halves);
  Tile tile;
  for (u32 index = 0; index < 64; index++) tile.elements[index] = Half::widen(halves[index]);
  return tile;
}

// D = A B + C, of 16 by 8 by 8 * STEPS. For each step A has two fragments, upper and lower, and B one, transposed.
// C and D have four rows of registers: the even and the odd columns of the upper half, then of the lower.
// PTX leaves the order and the rounding of the sum open. Here it is in order, rounded to nearest at each term.
template <class Half, u32 STEPS> void multiply_matrices(Warp &warp, Operands operands, Mask lanes) {
  require_whole_warp(warp, lanes);
  Operands d = operands, a = d + 4, b = a + 2 * STEPS, c = b + STEPS;
  Tile sums[2];
  for (u32 half = 0; half < 2; half++) {
    const Row *even = &warp[c[2 * half]], *odd = &warp[c[2 * half + 1]];
    for (u32 lane = 0; lane < LANES; lane++) {
      sums[half].elements[2 * lane] = value_in<f32>(even, lane);
      sums[half].elements[2 * lane + 1] = value_in<f32>(odd, lane);
    }
  }
  for (u32 step = 0; step < STEPS; step++) {
    Tile right = widened<Half>(transposed(bit_cast<Fragment>(warp[b[step]])));
    for (u32 half = 0; half < 2; half++) {
      Tile left = widened<Half>(bit_cast<Fragment>(warp[a[2 * step + half]]));
      for (u32 k = 0; k < 8; k++)
#pragma unroll
        for (u32 row = 0; row < 8; row++)
          sums[half].lines[row] = fma(Line(left.elements[8 * row + k]), right.lines[k], sums[half].lines[row]);
    }
  }
  for (u32 half = 0; half < 2; half++) {
    Result<f32> even, odd;
    for (u32 lane = 0; lane < LANES; lane++) {
      even.set(lane, sums[half].elements[2 * lane]);
      odd.set(lane, sums[half].elements[2 * lane + 1]);
    }
    even.commit(warp, d[2 * half], ALL);
    odd.commit(warp, d[2 * half + 1], ALL);
  }
}

inline void define_matrices() {
  define_operation("ldmatrix", load_matrices<false>);
  define_operation("ldmatrix.trans", load_matrices<true>);
  define_operation("mma.k8.f16", multiply_matrices<Float16, 1>);
  define_operation("mma.k16.f16", multiply_matrices<Float16, 2>);
  define_operation("mma.k8.bf16", multiply_matrices<BFloat16, 1>);
  define_operation("mma.k16.bf16", multiply_matrices<BFloat16, 2>);
}
