// fp64 on the ring. wgmma has no fp64, so the consumers read their fragments themselves, and multiply with mma.sync.
//
// The sums lie as wgmma's do, except that both consumers have all the rows, and take groups of 8 columns in turn.
#pragma once
#include "gemm/mma/instruction.cuh"
#include "gemm/tma/ring.cuh"

static_assert(DTYPE == FP64 && CONSUMERS == 2);
constexpr int FRAGMENTS = BM / 64;
constexpr int COLUMN_STEP = 16;
constexpr int SUMS = BN / COLUMN_STEP * 4;
using Accumulators = double[FRAGMENTS][SUMS];

// A consumer warp's first row and column in the tile.
INLINE Tile corner_of(int warp) { return {warp % 4 * 16, warp / 4 * 8}; }

// Reads a thread's part of an operand's fragments.
//
// The terms of a sum can come in any order that A and B share. This one avoids bank conflicts in every layout.
template <bool K_MAJOR>
struct Reader {
  u32 start;

  // `side` is the warp's first row of A or column of B in the tile.
  INLINE Reader(u32 side) {
    const u32 lane = threadIdx.x % 32;
    const u32 t = lane % 4;
    start = offset_in_stage<K_MAJOR>(side + lane / 4, t % 2 + t / 2 * 8 + 2 * t);
  }

  // The thread's `word`th term, `along` rows or columns further on.
  INLINE void read(double& to, u32 operand, int along, int word) const {
    // Within the swizzle's 1024 bytes, the distance from the first passes through as one XOR with a constant.
    const u32 distance = offset_in_stage<K_MAJOR>(along, 2 * word);
    load_shared(to, operand + (start ^ distance % 1024) + distance / 1024 * 1024);
  }
};

// Adds the current stage to a warp's sums, and has finished with the stage when it returns.
INLINE void multiply_stage(Accumulators& sums, const Ring& ring, int warp) {
  const Reader<A_K_MAJOR> of_a(corner_of(warp).m);
  const Reader<B_K_MAJOR> of_b(corner_of(warp).n);
  // A thread has four of the stage's 16 terms: of rows g and g + 8 of A alternately, and of column g of B.
  double a[FRAGMENTS][2][4], b[2][4];
  const auto read_b = [&](int j) {
#pragma unroll
    for (int word = 0; word < 4; ++word) of_b.read(b[j % 2][word], ring.b(), j * COLUMN_STEP, word);
  };
  read_b(0);
#pragma unroll
  for (int i = 0; i < 8 * FRAGMENTS; ++i)
    of_a.read(a[i / 8][i % 8 / 4][i % 4], ring.a(), i / 8 * 64 + i % 2 * 8, i % 8 / 2);
#pragma unroll
  for (int j = 0; j < SUMS / 4; ++j) {
    if (j + 1 < SUMS / 4) read_b(j + 1);
    // Two instructions of 8 terms draw less power than Hopper's one of 16.
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < FRAGMENTS; ++i)
        mma(reinterpret_cast<double (&)[4]>(sums[i][4 * j]), a[i][half], b[j % 2][2 * half], b[j % 2][2 * half + 1]);
    }
  }
  // The loads must have completed before TMA may overwrite what they read.
  fence_for_tma();
  __syncwarp();
}
