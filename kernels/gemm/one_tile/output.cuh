// How a block's only tile reaches C: through shared memory, where it lies as in C, so that the stores are whole rows
// whether or not the operands were swapped.
#pragma once
#include "gemm/wgmma/instruction.cuh"

static_assert(sizeof(In) == 2);
constexpr int CONSUMER_THREADS = 32 * CONSUMER_WARPS;

struct OutputTile {
  static constexpr int ROWS = SWAPPED ? BN : BM;
  static constexpr int COLS = SWAPPED ? BM : BN;
  // Bytes from row to row, in the output type and in fp32. The padding avoids bank conflicts.
  static constexpr u32 ROUNDED_PITCH = (COLS / 8 | 1) * 16;
  static constexpr u32 SUMS_PITCH = SWAPPED ? 4 * COLS + 16 : (COLS / 8 | 1) * 32;

  const Matrix& c;
  int row, col;    // of the tile's first element in C
  int rows, cols;  // that lie inside C
  u32 shared;
  int warp_row;  // the first of the warp's 16 rows of the instruction

  // `first_row` and `first_col` are those of the GEMM that the kernel computes.
  INLINE OutputTile(const Matrix& c, int first_row, int first_col, u32 shared, int warp_row)
      : c(c), shared(shared), warp_row(warp_row) {
    row = SWAPPED ? first_col : first_row;
    col = SWAPPED ? first_row : first_col;
    rows = min(ROWS, int(c.rows) - row);
    cols = min(COLS, int(c.cols) - col);
  }

  // All consumers: rounds and stores the tile.
  INLINE void store(const Accumulators& sums) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SUMS; i += 4) {
      const float* four = &sums[i / SUMS][i % SUMS];
      const int down = warp_row + i / SUMS * 64;
      const int across = i % SUMS * 2;
      const u32 offset = SWAPPED ? (across + lane % 8) * ROUNDED_PITCH + (down + (lane & 8)) * 2
                                 : (down + lane % 16) * ROUNDED_PITCH + across * 2;
      store_two_matrices<SWAPPED>(shared + offset, Output::pack(four[0], four[1]), Output::pack(four[2], four[3]));
    }
    sync_first<CONSUMER_THREADS>();
    constexpr int ACROSS = COLS / 8;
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
      const float* two = &sums[i / SUMS][i % SUMS];
      const int down = warp_row + i / SUMS * 64 + i % 4 * 4 + lane / 4;
      const int across = i % SUMS / 4 * 8 + lane % 4 * 2;
      if constexpr (SWAPPED) {
        for (int j = 0; j < 2; ++j) store_shared(shared + (across + j) * SUMS_PITCH + down * 4, two[j]);
      } else {
        store_shared(shared + down * SUMS_PITCH + across * 4, two[0], two[1]);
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
