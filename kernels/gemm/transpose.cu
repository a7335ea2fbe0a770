// Repacks an operand as K-major, which is the only order that wgmma reads fp8 and tf32 in.
//
// A tile passes through shared memory, so both the reads and the writes are coalesced.
#include "common/gemm.cuh"

constexpr int SIDE = 64;
constexpr int THREADS = 256;

extern "C" __global__ void __launch_bounds__(THREADS) transpose(Matrix from, Matrix to) {
  __shared__ In tile[SIDE][SIDE + 4 / sizeof(In)];  // one bank of padding
  const u64 across = (from.cols + SIDE - 1) / SIDE;
  const u64 row = blockIdx.x / across * SIDE;
  const u64 col = blockIdx.x % across * SIDE;
  const int x = threadIdx.x % SIDE;
  await_previous_kernel();
#pragma unroll
  for (int y = threadIdx.x / SIDE; y < SIDE; y += THREADS / SIDE) {
    if (row + y < from.rows && col + x < from.cols) tile[y][x] = *from.at<In>(row + y, col + x);
  }
  __syncthreads();
#pragma unroll
  for (int y = threadIdx.x / SIDE; y < SIDE; y += THREADS / SIDE) {
    if (col + y < to.rows && row + x < to.cols) *to.at<In>(col + y, row + x) = tile[x][y];
  }
}
