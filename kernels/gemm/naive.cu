// Rung 1: one thread for each element of C, reading its operands straight from global memory.
//
// Neighbouring threads take neighbouring columns, so a warp's loads of B coalesce and its loads of
// A are one broadcast. Every multiply-add still costs two loads, and the caches are the limit.
#include "common/block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm_naive(const Operands p) {
  const Block block(p);
  const int row = block.row + threadIdx.x / BN;
  const int col = block.col + threadIdx.x % BN;
  await_previous_kernel();
  if (row >= p.c.rows || col >= p.c.cols) return;

  const In* a = A_K_MAJOR ? p.a.at<In>(row, 0) : p.a.at<In>(0, row);
  const In* b = B_K_MAJOR ? p.b.at<In>(col, 0) : p.b.at<In>(0, col);
  const u64 step_a = A_K_MAJOR ? 1 : p.a.pitch;
  const u64 step_b = B_K_MAJOR ? 1 : p.b.pitch;
  Sum sum = 0;
  int k = 0;
  if constexpr (B_K_MAJOR) {
    // Here a column of B is a row in memory, so a thread coalesces its own loads, 16 bytes at a time.
    for (; k + Vector<In>::SIZE <= p.depth(); k += Vector<In>::SIZE) {
      const auto x = *reinterpret_cast<const Vector<In>*>(a + k);
      const auto y = *reinterpret_cast<const Vector<In>*>(b + k);
      for (int i = 0; i < Vector<In>::SIZE; ++i) sum += Input::widen(x.at[i]) * Input::widen(y.at[i]);
    }
  }
  for (; k < p.depth(); ++k) sum += Input::widen(a[k * step_a]) * Input::widen(b[k * step_b]);
  *p.c.at<Out>(row, col) = Output::narrow(sum);
}
