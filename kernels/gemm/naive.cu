// Rung 1: one thread for each element of C, reading its operands straight from global memory.
//
// Neighbouring threads take neighbouring elements along the side on which an operand is contiguous,
// so a warp's loads coalesce. Every multiply-add still costs two loads, and the caches are the limit.
#include "common/gemm.cuh"

constexpr int SIDE = 32;

extern "C" __global__ void __launch_bounds__(SIDE * SIDE) gemm_naive(Matrix a, Matrix b, Matrix c) {
  const u64 tiles_n = (c.cols + SIDE - 1) / SIDE, depth = A_K_MAJOR ? a.cols : a.rows;
  const u64 row = blockIdx.x / tiles_n * SIDE + threadIdx.x / SIDE;
  const u64 col = blockIdx.x % tiles_n * SIDE + threadIdx.x % SIDE;
  if (row >= c.rows || col >= c.cols) return;

  const In* from_a = A_K_MAJOR ? a.at<In>(row, 0) : a.at<In>(0, row);
  const In* from_b = B_K_MAJOR ? b.at<In>(col, 0) : b.at<In>(0, col);
  const u64 step_a = A_K_MAJOR ? 1 : a.pitch, step_b = B_K_MAJOR ? 1 : b.pitch;
  Sum sum = 0;
  u64 k = 0;
  if constexpr (B_K_MAJOR) {
    // In this layout the lanes read different rows of B, so each takes 16 bytes of its row at once.
    for (; k + Vector<In>::SIZE <= depth; k += Vector<In>::SIZE) {
      const auto x = *reinterpret_cast<const Vector<In>*>(from_a + k);
      const auto y = *reinterpret_cast<const Vector<In>*>(from_b + k);
      for (int i = 0; i < Vector<In>::SIZE; ++i) sum += Input::widen(x.at[i]) * Input::widen(y.at[i]);
    }
  }
  for (; k < depth; ++k) sum += Input::widen(from_a[k * step_a]) * Input::widen(from_b[k * step_b]);
  *c.at<Out>(row, col) = Output::narrow(sum);
}
