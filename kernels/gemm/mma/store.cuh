// How a warp's sums reach C.
#pragma once
#include "common/block.cuh"
#include "gemm/mma/instruction.cuh"

// Stores a warp's fragments, from a row and column of the block's tile. All threads of the block must call it.
//
// A thread holds pairs of elements, which in a 16-bit type would fill only half of a sector per store. So away from
// the edges such a tile passes through the `shared` memory that the ring has left, and is stored in whole rows.
template <int DOWN, int ACROSS>
INLINE void store_sums(const Sum (&sums)[DOWN * ACROSS][4], const Operands& p, const Block& block, bool inner_tile,
                       u8* shared, int down, int across) {
  const int lane = threadIdx.x % 32;
#if DTYPE == BF16 || DTYPE == FP16
  if (inner_tile) {
    // One vector of padding per row avoids bank conflicts.
    using Row = uint4[ACROSS + 1];
    Row* const rows = reinterpret_cast<Row*>(shared) + threadIdx.x / 32 * 16 * DOWN;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * DOWN * ACROSS; ++i) {
      const Sum* two = &sums[i / 2][i % 2 * 2];
      reinterpret_cast<u32*>(&rows[i / 2 / ACROSS * 16 + i % 2 * 8 + lane / 4][i / 2 % ACROSS])[lane % 4] =
          Output::pack(two[0], two[1]);
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < 16 * DOWN; first += 32 / ACROSS) {
      const int row = first + lane / ACROSS;
      const int vector = lane % ACROSS;
      *reinterpret_cast<uint4*>(p.c.at<Out>(block.row + down + row, block.col + across + 8 * vector)) =
          rows[row][vector];
    }
    return;
  }
#endif
#pragma unroll
  for (int i = 0; i < 2 * DOWN; ++i) {
#pragma unroll
    for (int j = 0; j < ACROSS; ++j)
      block.store<2>(p, down + 8 * i + lane / 4, across + 8 * j + lane % 4 * 2, &sums[i / 2 * ACROSS + j][i % 2 * 2]);
  }
}
