// C += A B in fp64 on the scalar units. It shares no code with the kernels that it checks.
#include "check/values.cuh"

constexpr int SIDE = 64;
constexpr int DEPTH = 16;
constexpr int EACH = 4;
constexpr int ACROSS = SIDE / EACH;
constexpr int THREADS = ACROSS * ACROSS;
using Panel = double[DEPTH][SIDE + 1];

INLINE void load_panel(Panel& panel, const Values& from, bool k_major, u64 first, u64 k) {
  for (int i = threadIdx.x; i < SIDE * DEPTH; i += THREADS) {
    const int side = k_major ? i / DEPTH : i % SIDE;
    const int term = k_major ? i % DEPTH : i / SIDE;
    const u64 row = k_major ? first + side : k + term;
    const u64 col = k_major ? k + term : first + side;
    panel[term][side] = row < from.matrix.rows && col < from.matrix.cols ? from.load(row, col) : 0.0;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    reference(Values a, u32 a_k_major, Values b, u32 b_k_major, Matrix c) {
  __shared__ Panel of_a, of_b;
  const u64 tiles_n = (c.cols + SIDE - 1) / SIDE;
  const u64 depth = a_k_major ? a.matrix.cols : a.matrix.rows;
  const u64 first_row = blockIdx.x / tiles_n * SIDE;
  const u64 first_col = blockIdx.x % tiles_n * SIDE;
  const int y = threadIdx.x / ACROSS;
  const int x = threadIdx.x % ACROSS;
  double sums[EACH][EACH] = {};
  for (u64 k = 0; k < depth; k += DEPTH) {
    load_panel(of_a, a, a_k_major, first_row, k);
    load_panel(of_b, b, b_k_major, first_col, k);
    __syncthreads();
#pragma unroll
    for (int term = 0; term < DEPTH; ++term) {
      for (int i = 0; i < EACH; ++i) {
        for (int j = 0; j < EACH; ++j) sums[i][j] += of_a[term][y + i * ACROSS] * of_b[term][x + j * ACROSS];
      }
    }
    __syncthreads();
  }
  for (int i = 0; i < EACH; ++i) {
    for (int j = 0; j < EACH; ++j) {
      const u64 row = first_row + y + i * ACROSS;
      const u64 col = first_col + x + j * ACROSS;
      if (row < c.rows && col < c.cols) *c.at<double>(row, col) += sums[i][j];
    }
  }
}
