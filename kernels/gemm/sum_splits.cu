// The second half of split-K: adds the stacked partial GEMMs and rounds them into C.
//
// A block takes 32 vectors of C. Its warps each add some of the splits, so that a small C with a
// long K still has many loads in flight.
#include "common/gemm.cuh"

constexpr int WARPS = 8;
using Part = Vector<Sum>;

extern "C" __global__ void __launch_bounds__(32 * WARPS) sum_splits(Matrix partials, Matrix c, u32 splits) {
  __shared__ Part of_warp[WARPS][32];
  const u32 lane = threadIdx.x % 32;
  const u32 warp = threadIdx.x / 32;
  const u64 across = (c.cols + Part::SIZE - 1) / Part::SIZE;
  const u64 index = u64(blockIdx.x) * 32 + lane;
  const u64 row = index / across;
  const u64 col = index % across * Part::SIZE;
  await_previous_kernel();

  Part sum = {};
  if (row < c.rows) {
#pragma unroll 4
    for (u32 split = warp; split < splits; split += WARPS) {
      const Part part = *reinterpret_cast<const Part*>(partials.at<Sum>(split * c.rows + row, col));
      for (int i = 0; i < Part::SIZE; ++i) sum.at[i] += part.at[i];
    }
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  if (warp < Part::SIZE && row < c.rows && col + warp < c.cols) {
    Sum total = 0;
    for (int other = 0; other < WARPS; ++other) total += of_warp[other][lane].at[warp];
    *c.at<Out>(row, col + warp) = Output::narrow(total);
  }
}
