// Each kernel runs as one block of 64 threads, with 256 bytes of dynamic shared memory. With FAULTY=0 it copies the 64
// numbers of `in`, which count from zero, to `out`. With FAULTY=1 it has the fault that its macro names.
#define KERNEL(kind, name) extern "C" __global__ void kind##__##name(int *out, int *in)
#define T threadIdx.x
#define UNLESS_FAULTY(statement) if (!FAULTY) statement

__device__ void copy(int *to, const int *from) {
  int target = __cvta_generic_to_shared(to);
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(from) : "memory");
}
__device__ void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> __device__ void wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }
__device__ __noinline__ int through_pointer(int *pointer) { return *pointer; }

__device__ int load_fragment(int *tile) {
  int word, row = __cvta_generic_to_shared(tile + T % 8 * 4);
  asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(word) : "r"(row) : "memory");
  return word;
}

extern __shared__ int dynamic[];
__device__ int zeros[64];
__constant__ int constants[64];

KERNEL(out_of_bounds, global_read) { out[T] = in[T + FAULTY]; }
KERNEL(out_of_bounds, global_write) { out[(int)T - FAULTY] = in[T]; }
KERNEL(out_of_bounds, truncated_pointer) { out[T] = (FAULTY ? (int *)(long)(unsigned)(long)in : in)[T]; }
KERNEL(out_of_bounds, variable) { out[T] = T + zeros[T + FAULTY]; }
KERNEL(out_of_bounds, constant) { out[T] = T + constants[T + FAULTY]; }
KERNEL(out_of_bounds, atomic) { out[T] = atomicAdd(in + T + FAULTY, 0); }

KERNEL(out_of_bounds, shared_into_its_neighbour) {
  __shared__ int first[64], second[64];
  first[T + FAULTY] = T;
  second[T] = 0;
  __syncthreads();
  out[T] = first[T] + second[63 - T];
}

KERNEL(out_of_bounds, dynamic_shared) {
  dynamic[T + FAULTY] = T;
  __syncthreads();
  out[T] = dynamic[T];
}

KERNEL(out_of_bounds, local) {
  int table[64];
  for (int i = 0; i < 64; i++) table[i] = in[i];
  out[T] = table[in[T] + FAULTY];
}

KERNEL(out_of_bounds, generic) {
  dynamic[T] = T;
  __syncthreads();
  out[T] = through_pointer(T % 2 ? dynamic + T + FAULTY : in + T);
}

KERNEL(out_of_bounds, copy_source) {
  copy(dynamic + T, in + T + FAULTY), commit(), wait<0>();
  out[T] = dynamic[T];
}

KERNEL(misaligned, global) {
  if (T < 16 - FAULTY) ((int4 *)out)[T] = ((int4 *)(in + FAULTY))[T];
}

KERNEL(misaligned, shared) {
  dynamic[T] = T;
  __syncthreads();
  if (T < 32 - FAULTY) ((long *)out)[T] = ((long *)(dynamic + FAULTY))[T];
}

KERNEL(misaligned, local) {
  int table[65];
  for (int i = 0; i < 64; i++) table[i] = in[i];
  out[T] = *(int *)((char *)table + 4 * in[T] + FAULTY * in[2]);
}

KERNEL(misaligned, copy_source) {
  copy(dynamic + T, (int *)((char *)(in + T) + 2 * FAULTY)), commit(), wait<0>();
  out[T] = dynamic[T];
}

KERNEL(misaligned, ldmatrix) {
  dynamic[T] = T;
  __syncthreads();
  out[T] = load_fragment(dynamic + T / 32 * 32 + FAULTY);
}

KERNEL(read_only, constant) {
  *(FAULTY && in[1] ? constants + T : out + T) = T;
}

// Every cell has been written before, so that what is found is the race itself.
__device__ void clear() {
  dynamic[T] = 0;
  __syncthreads();
}

template <int DISTANCE> __device__ void barrier() { DISTANCE < 32 ? __syncwarp() : __syncthreads(); }

template <int DISTANCE> __device__ void write_read(int *out) {
  clear();
  dynamic[T] = T ^ DISTANCE;
  UNLESS_FAULTY(barrier<DISTANCE>());
  out[T] = dynamic[T ^ DISTANCE];
}

template <int DISTANCE> __device__ void read_write(int *out) {
  clear();
  out[T] = T + dynamic[T ^ DISTANCE];
  UNLESS_FAULTY(barrier<DISTANCE>());
  dynamic[T] = 1;
}

template <int DISTANCE> __device__ void write_write(int *out) {
  dynamic[T ^ DISTANCE] = -1;
  UNLESS_FAULTY(barrier<DISTANCE>());
  dynamic[T] = T;
  __syncthreads();
  out[T] = dynamic[T];
}

KERNEL(race, write_read_in_a_warp) { write_read<1>(out); }
KERNEL(race, write_read_across_warps) { write_read<32>(out); }
KERNEL(race, read_write_in_a_warp) { read_write<1>(out); }
KERNEL(race, read_write_across_warps) { read_write<32>(out); }
KERNEL(race, write_write_in_a_warp) { write_write<1>(out); }
KERNEL(race, write_write_across_warps) { write_write<32>(out); }

KERNEL(race, two_lanes_of_one_store) {
  dynamic[T >> FAULTY] = T;
  __syncthreads();
  out[T] = dynamic[T];
}

KERNEL(race, warp_barrier_for_another_warp) {
  clear();
  dynamic[T] = T ^ 32;
  FAULTY ? __syncwarp() : __syncthreads();
  out[T] = dynamic[T ^ 32];
}

KERNEL(race, barrier_of_the_wrong_lanes) {
  dynamic[T] = T ^ 1;
  __syncwarp(FAULTY ? 0x55555555 << T % 2 : 3 << (T & 30));
  out[T] = dynamic[T ^ 1];
}

KERNEL(race, shuffle_for_a_barrier) {
  dynamic[T] = T ^ 1;
  int zero = __shfl_sync(~0u, in[0], 0);
  UNLESS_FAULTY(__syncwarp());
  out[T] = dynamic[(T ^ 1) + zero];
}

KERNEL(race, an_earlier_warp_among_the_readers) {
  clear();
  out[T] = T + dynamic[in[0]];
  FAULTY ? __syncwarp() : __syncthreads();
  if (T == 63) dynamic[0] = 1;
}

KERNEL(race, one_byte_of_a_word) {
  ((char *)dynamic)[T] = T;
  UNLESS_FAULTY(__syncwarp());
  out[T] = dynamic[T / 4] >> T % 4 * 8 & 255;
}

KERNEL(race, atomics_then_a_read) {
  clear();
  atomicAdd(dynamic, 1);
  FAULTY ? __syncwarp() : __syncthreads();
  out[T] = T == 63 ? dynamic[0] - 1 : T;
}

KERNEL(race, ldmatrix_then_the_next_tile) {
  dynamic[T] = T;
  __syncwarp();
  out[T] = load_fragment(dynamic + T / 32 * 32);
  UNLESS_FAULTY(__syncwarp());
  dynamic[T] = 0;
}

KERNEL(race, copy_of_another_thread) {
  copy(dynamic + T, in + (T ^ 1));
  commit();
  __syncthreads();
  wait<0>();
  UNLESS_FAULTY(__syncthreads());
  out[T] = dynamic[T ^ 1];
}

KERNEL(race, copy_over_what_is_being_read) {
  clear();
  int zero = dynamic[T ^ 32];
  UNLESS_FAULTY(__syncthreads());
  copy(dynamic + T, in + T), commit(), wait<0>();
  out[T] = dynamic[T] + zero;
}

KERNEL(race, global_write_write) {
  out[T ^ 32] = -1;
  UNLESS_FAULTY(__syncthreads());
  out[in[T]] = T;
}

KERNEL(race, global_lanes_of_one_store) { out[T >> FAULTY] = T; }

KERNEL(race, global_write_read) {
  in[T] = T ^ 1;
  UNLESS_FAULTY(__syncwarp());
  out[T] = in[T ^ 1];
}

KERNEL(race, stale_cache) {
  in[T] = T + 1;
  __syncthreads();
  out[T] = (FAULTY ? __ldg(in + T) : in[T]) - 1;
}

KERNEL(async_copy, read_before_the_wait) {
  copy(dynamic + T, in + T), commit();
  __syncthreads();
  UNLESS_FAULTY(wait<0>());
  out[T] = dynamic[T];
  wait<0>();
}

KERNEL(async_copy, write_before_the_wait) {
  copy(dynamic + T, in + T), commit();
  UNLESS_FAULTY(wait<0>());
  dynamic[T] = T;
  wait<0>();
  out[T] = dynamic[T];
}

KERNEL(async_copy, one_group_too_many) {
  copy(dynamic + T, in + T), commit(), commit();
  wait<1 + FAULTY>();
  out[T] = dynamic[T];
  wait<0>();
}

KERNEL(async_copy, never_committed) {
  copy(dynamic + T, in + T);
  if (T != 5 || !FAULTY) commit();
  wait<0>();
  out[T] = dynamic[T];
}

KERNEL(async_copy, exit_in_flight) {
  copy(dynamic + T, in + T), commit();
  out[T] = T;
  UNLESS_FAULTY(wait<0>());
}

KERNEL(uninitialised, shared) {
  if (T < 64 - FAULTY) dynamic[T] = T;
  __syncthreads();
  out[T] = dynamic[T];
}

KERNEL(uninitialised, ldmatrix) {
  if (T < 64 - FAULTY) dynamic[T] = T;
  __syncthreads();
  out[T] = load_fragment(dynamic + T / 32 * 32);
}

KERNEL(uninitialised, atomic) {
  UNLESS_FAULTY(dynamic[T] = 0);
  out[T] = T + atomicAdd(dynamic + T, 1);
}

KERNEL(divergence, barrier_in_some_lanes) {
  if (in[T] < 64 - 5 * FAULTY) __syncthreads();
  out[T] = T;
}

KERNEL(divergence, barrier_after_a_warp_returns) {
  out[T] = T;
  if (in[T] >= 64 - 32 * FAULTY) return;
  __syncthreads();
}

KERNEL(divergence, two_barriers) {
  if (in[T] < 64 - 32 * FAULTY) __syncthreads(), out[T] = T;
  else out[T] = T, __syncthreads();
}

KERNEL(divergence, barrier_in_an_uneven_loop) {
  for (int i = in[T]; i < 128 - FAULTY; i += 64) __syncthreads();
  out[T] = T;
}

KERNEL(divergence, shuffle_without_all_its_members) {
  out[T] = T % 32 < 16 ? __shfl_xor_sync(FAULTY ? ~0u : 0xffff, T ^ 1, 1) : T;
}

KERNEL(divergence, shuffle_from_outside_the_mask) {
  out[T] = T % 32 < 16 ? __shfl_xor_sync(0xffff, T ^ 1, FAULTY ? 16 : 1) : T;
}

KERNEL(divergence, lane_outside_its_mask) {
  __syncwarp(FAULTY ? 0xffff : ~0u);
  out[T] = T;
}

KERNEL(divergence, vote_with_two_masks) { out[T] = T * __all_sync(FAULTY && T == 1 ? 3 : ~0u, in[1]); }

KERNEL(divergence, mma_in_some_lanes) {
  float d = T, e = 0;
  if (in[T] < 64 - FAULTY)
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %1, %1}, {%2, %2}, {%2}, {%0, %1, %1, %1};"
                 : "+f"(d), "+f"(e) : "r"(in[0]));
  out[T] = d;
}

KERNEL(trap, reached) {
  if (in[T] == 64 - FAULTY) __trap();
  out[T] = T;
}
