// How a block's only tile reaches C: through shared memory, where it lies as in C, so that the stores are whole rows
// whether or not the operands were swapped.
#pragma once
#include "gemm/one_tile/multiply.cuh"

constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS;

struct OutputTile {
  static constexpr int ROWS = SWAPPED ? BN : BM;
  static constexpr int COLS = SWAPPED ? BM : BN;
  // Bytes from row to row, for the sums and in the output type. The padding avoids bank conflicts.
  static constexpr u32 SUMS_PITCH = SWAPPED ? sizeof(Sum) * COLS + 16 : (COLS / 8 | 1) * 8 * sizeof(Sum);
  static constexpr u32 ROUNDED_PITCH = sizeof(Out) == 2 ? (COLS / 8 | 1) * 16 : SUMS_PITCH;

  const Matrix& c;
  int row, col;    // of the tile's first element in C
  int rows, cols;  // that lie inside C
  u32 shared;
  Tile corner;  // the warp's first sum, in the kernel's tile

  // `first_row` and `first_col` are those of the GEMM that the kernel computes.
  INLINE OutputTile(const Matrix& c, int first_row, int first_col, u32 shared, Tile corner)
      : c(c), shared(shared), corner(corner) {
    row = SWAPPED ? first_col : first_row;
    col = SWAPPED ? first_row : first_col;
    rows = min(ROWS, int(c.rows) - row);
    cols = min(COLS, int(c.cols) - col);
  }

  // All consumers: rounds and stores the tile.
  INLINE void store(const Accumulators& sums) const {
#if DTYPE == FP64 || DTYPE == TF32
    stage_sums(sums);
#else
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SUMS; i += 4) {
      const float* four = &sums[i / SUMS][i % SUMS];
      const int down = corner.m + i / SUMS * 64;
      const int across = i % SUMS * 2;
      const u32 offset = SWAPPED ? (across + lane % 8) * ROUNDED_PITCH + (down + (lane & 8)) * 2
                                 : (down + lane % 16) * ROUNDED_PITCH + across * 2;
      store_two_matrices<SWAPPED>(shared + offset, Output::pack(four[0], four[1]), Output::pack(four[2], four[3]));
    }
#endif
    sync_first<CONSUMER_THREADS>();
    constexpr int ACROSS = COLS / Vector<Out>::SIZE;
    constexpr int BATCH = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < rows * ACROSS; first += BATCH * CONSUMER_THREADS) {
      uint4 runs[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const u32 index = min(first + i * CONSUMER_THREADS, ROWS * ACROSS - 1);
        runs[i] = read_shared<uint4>(shared + index / ACROSS * ROUNDED_PITCH + index % ACROSS * 16);
      }
#pragma unroll
      for (int i = 0; i < BATCH; ++i) write(first + i * CONSUMER_THREADS, runs[i]);
    }
  }

  // All consumers: puts the unrounded sums in shared memory.
  INLINE void stage_sums(const Accumulators& sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SUMS; i += 2) {
      const Sum* two = &sums[i / SUMS][i % SUMS];
      const int down = corner.m + i / SUMS * 64 + i % 4 * 4 + lane / 4;
      const int across = corner.n + i % SUMS / 4 * COLUMN_STEP + lane % 4 * 2;
      if constexpr (SWAPPED) {
        for (int j = 0; j < 2; ++j) store_shared(shared + (across + j) * SUMS_PITCH + down * sizeof(Sum), two[j]);
      } else {
        store_shared(shared + down * SUMS_PITCH + across * sizeof(Sum), two[0], two[1]);
      }
    }
  }

  // Writes the tile's `index`th run of elements, if it lies inside C. The host makes sure that no run straddles an
  // edge.
  template <class Run>
  INLINE void write(u32 index, Run run) const {
    constexpr int WIDTH = sizeof(Run) / sizeof(Out);
    constexpr int ACROSS = COLS / WIDTH;
    const int down = index / ACROSS;
    const int across = index % ACROSS * WIDTH;
    if (down < rows && across < cols) *reinterpret_cast<Run*>(c.at<Out>(row + down, col + across)) = run;
  }
};
