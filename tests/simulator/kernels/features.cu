// Control flow, warp-wide instructions and atomics, as the compiler spells them.
#include <cuda_fp16.h>

#define KERNEL extern "C" __global__ void
#define T threadIdx.x

KERNEL coordinates(uint4 *out) {
  int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x, lane;
  asm("mov.u32 %0, %%laneid;" : "=r"(lane));
  out += 2 * (block * blockDim.x * blockDim.y * blockDim.z + thread);
  out[0] = {blockIdx.z, blockIdx.y, blockIdx.x, warpSize};
  out[1] = {threadIdx.z, threadIdx.y, threadIdx.x, (unsigned)lane};
}

struct Walk {
  char parity;
  long value;
  short steps;
};

__device__ __noinline__ long triple(long value) { return 3 * value + 1; }

__device__ __noinline__ Walk step(Walk walk) {
  return {char(-(walk.value & 1)), walk.value & 1 ? triple(walk.value) : walk.value / 2, short(walk.steps + 1)};
}

// Each lane loops and calls in its own way. Afterwards they must be together again.
KERNEL collatz(int *steps, int *odd, unsigned *together) {
  Walk walk = {0, T % 2 ? triple(T) : T + 1, 0};
  int total = 0;
  while (walk.value != 1) walk = step(walk), total -= (signed char)walk.parity;
  steps[T] = walk.steps, odd[T] = total, together[T] = __activemask();
}

KERNEL many_cases(int *out, const int *in) {
  int x = in[T];
#define CASE(n) case n: out[T] = in[(n * 7 + 3) % 32] * (n + 2) + n; asm volatile("// " #n); break;
#define CASES(n) CASE((n)) CASE((n + 1)) CASE((n + 2)) CASE((n + 3))
  switch (x) {
    CASES(0) CASES(4) CASES(8) CASES(12) CASES(16) CASES(20) CASES(24)
    default: out[T] = -1;
  }
}

KERNEL shuffles(int *out, int width) {
  out[T] = __shfl_up_sync(~0u, T, 3, width);
  out[32 + T] = __shfl_down_sync(~0u, T, 3, width);
  out[64 + T] = __shfl_xor_sync(~0u, T, 5, width);
  out[96 + T] = __shfl_sync(~0u, T, 37 - T, width);
}

// Each half of the warp is a group of its own.
KERNEL votes(int *out, const int *in) {
  unsigned half = 0xffffu << (T & 16);
  int x = in[T];
  out += 7 * T;
  out[0] = __ballot_sync(half, x > 0), out[1] = __any_sync(half, x < 0), out[2] = __all_sync(half, x > 0);
  out[3] = __uni_sync(half, x < 0), out[4] = __reduce_add_sync(half, x), out[5] = __reduce_min_sync(half, x);
  out[6] = __reduce_max_sync(half, (unsigned)x);
}

KERNEL block_votes(int *out) {
  out += 5 * T;
  out[0] = __syncthreads_count(T % 3 == 0), out[1] = __syncthreads_or(T == 69), out[2] = __syncthreads_or(T == 70);
  out[3] = __syncthreads_and(T < 70), out[4] = __syncthreads_and(T > 0);
}

KERNEL meet_in_two_arms(int *out) {
  __shared__ int cells[32];
  if (T % 2) cells[T] = T, __syncwarp(), out[T] = cells[T - 1];
  else cells[T] = out[T], __syncwarp(), atomicAdd(out + T, cells[T + 1]);
}

KERNEL wait_for_a_later_warp(volatile int *flag, int *out) {
  if (T == 32) *flag = 7;
  if (T == 0)
    while (!(*out = *flag)) {}
}

KERNEL atomics(int *integers, unsigned long long *wide, float *single, double *twice, __half *half) {
  __shared__ int sum;
  int i = blockIdx.x * blockDim.x + T;
  if (T == 0) sum = 0;
  __syncthreads();
  atomicAdd(&sum, i);
  __syncthreads();
  if (T == 0) atomicAdd(integers, sum);
  atomicMax(integers + 1, 50 - i), atomicMin(integers + 2, 50 - i), atomicOr(integers + 3, 1 << i % 5);
  atomicDec((unsigned *)integers + 4, 6);
  atomicAdd(single, 0.5f), atomicAdd(twice, 0.25), atomicAdd(half, __float2half(1));
  for (unsigned long long seen = 0, expected = 1; seen != expected;)
    expected = seen, seen = atomicCAS(wide, expected, expected + (1ull << 32) + 1);
}

KERNEL zero_fill(int4 *out, const char *in, int length) {
  __shared__ int4 tile[4];
  int rest = min(max(length - 16 * (int)T, 0), 16), to = __cvta_generic_to_shared(tile + T);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2; cp.async.wait_all;" ::"r"(to), "l"(in + 16 * T), "r"(rest)
               : "memory");
  out[T] = tile[T];
}

KERNEL narrow_loads(long *out, const signed char *bytes, const short2 *pairs) {
  short2 pair = pairs[T];
  out += 4 * T;
  out[0] = bytes[T], out[1] = (unsigned char)bytes[31 - T], out[2] = pair.x, out[3] = (unsigned short)pair.y;
}

__device__ int table[4] = {10, -20, 30};
__device__ int *second = table + 1;
__constant__ double scale = 2.5;

KERNEL variables(double *out) { *out = *second * scale + table[3]++; }

KERNEL gather_row(float *out, const float *rows, long row) { out[T] = rows[row * 32 + T]; }

KERNEL scalars(long *out, signed char a, unsigned short b, int c, long d) {
  out[0] = a, out[1] = b, out[2] = c, out[3] = d;
}
