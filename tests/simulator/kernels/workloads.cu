// Correct kernels of the usual kinds.

extern "C" __global__ void add_one(float *out, const float *x, long count) {
  long i = blockIdx.x * (long)blockDim.x + threadIdx.x;
  if (i < count) out[i] = x[i] + 1;
}

// Tiles of 64 by 64 by 16, and 4 by 4 for each of 256 threads.
extern "C" __global__ void matmul(float *out, const float *a, const float *b, int n, int k) {
  __shared__ __align__(16) float left[16][68], right[16][64];
  int x = threadIdx.x % 16, y = threadIdx.x / 16;
  float sums[4][4] = {};
  for (int start = 0; start < k; start += 16) {
    for (int row = y; row < 64; row += 16) left[x][row] = a[(blockIdx.y * 64 + row) * k + start + x];
    *(float4 *)&right[y][4 * x] = *(const float4 *)&b[(start + y) * n + blockIdx.x * 64 + 4 * x];
    __syncthreads();
#pragma unroll
    for (int step = 0; step < 16; step++) {
      float4 p = *(float4 *)&left[step][4 * y], q = *(float4 *)&right[step][4 * x];
      float ps[] = {p.x, p.y, p.z, p.w}, qs[] = {q.x, q.y, q.z, q.w};
      for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++) sums[i][j] = fmaf(ps[i], qs[j], sums[i][j]);
    }
    __syncthreads();
  }
  for (int i = 0; i < 4; i++)
    *(float4 *)&out[(blockIdx.y * 64 + 4 * y + i) * n + blockIdx.x * 64 + 4 * x] =
        make_float4(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
}

template <class Combine> __device__ float across_block(float value, float identity, Combine combine) {
  __shared__ float partial[32];
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = threadIdx.x % 32 < blockDim.x / 32 ? partial[threadIdx.x % 32] : identity;
  for (int step = 16; step; step /= 2) value = combine(value, __shfl_xor_sync(~0u, value, step));
  return value;
}

extern "C" __global__ void softmax(float *out, const float *x, int width) {
  x += blockIdx.x * width, out += blockIdx.x * width;
  float peak = -1e30f, sum = 0;
  for (int i = threadIdx.x; i < width; i += blockDim.x) peak = fmaxf(peak, x[i]);
  peak = across_block(peak, -1e30f, [](float a, float b) { return fmaxf(a, b); });
  for (int i = threadIdx.x; i < width; i += blockDim.x) sum += out[i] = expf(x[i] - peak);
  sum = across_block(sum, 0, [](float a, float b) { return a + b; });
  for (int i = threadIdx.x; i < width; i += blockDim.x) out[i] /= sum;
}
