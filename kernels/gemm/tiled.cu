// Rung 2: the block stages a square of A and of B in shared memory.
//
// Each element now leaves global memory once per block rather than once per thread, in a coalesced load
// whatever the layout. A multiply-add still reads two operands, so shared memory is the new limit.
#include "common/block.cuh"

static_assert(BM == BK && BN == BK && THREADS == BK * BK);

// The element of `matrix` at this thread's place in the square at `row`, `col`; zero past the edge.
INLINE Sum element(const Matrix& matrix, int row, int col) {
  row += threadIdx.x / BK;
  col += threadIdx.x % BK;
  return row < int(matrix.rows) && col < int(matrix.cols) ? Input::widen(*matrix.at<In>(row, col)) : 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) gemm_tiled(const Operands p) {
  // A's rows are read along K, several terms per load. B's padding spreads a column over all banks.
  __shared__ __align__(16) Sum a[BM][BK + Vector<Sum>::SIZE];
  __shared__ __align__(16) Sum b[BK][BN + 1];
  const Block block(p);
  const int y = threadIdx.x / BK;
  const int x = threadIdx.x % BK;
  await_previous_kernel();

  Sum sum = 0;
  for (int k = 0; k < p.depth(); k += BK) {
    if constexpr (A_K_MAJOR) a[y][x] = element(p.a, block.row, k);
    else a[x][y] = element(p.a, k, block.row);
    if constexpr (B_K_MAJOR) b[x][y] = element(p.b, block.col, k);
    else b[y][x] = element(p.b, k, block.col);
    __syncthreads();
#pragma unroll
    for (int term = 0; term < BK; ++term) sum += a[y][term] * b[term][x];
    __syncthreads();
  }
  block.store<1>(p, y, x, &sum);
}
