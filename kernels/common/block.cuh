// For the rungs that launch one block per tile: which tile a block has, and how its results are stored.
//
// BM, BN, BK   the tile, and the terms of K in one step
// THREADS      threads in a block
#pragma once
#include "common/signals.cuh"

// Every such kernel's argument. With split-K, each of `splits` parts of K has its own blocks, which
// write unrounded sums to that many matrices stacked in `partials`.
struct Operands {
  Matrix a, b, c, partials;
  u64 splits;
  u64 first_block;  // of this launch, where a GEMM that leaves SMs free takes several

  INLINE int depth() const { return A_K_MAJOR ? a.cols : a.rows; }
};

struct Block {
  int row, col;  // of the tile's first element
  int k, steps;  // this block's first term, and how many steps of BK it takes
  int split;

  INLINE Block(const Operands& p, const Signals& signals = {}) {
    const u32 group = SIGNALLED ? signals.band : 2048 / BM;
    const u32 tiles_m = (p.c.rows + BM - 1) / BM;
    const u32 tiles_n = (p.c.cols + BN - 1) / BN;
    const u32 index = u32(p.first_block) + blockIdx.x;
    const Tile tile = signals.reorder(nth_tile(index % (tiles_m * tiles_n), tiles_m, tiles_n, group));
    row = tile.m * BM;
    col = tile.n * BN;
    split = index / (tiles_m * tiles_n);
    const u32 all = (p.depth() + BK - 1) / BK;
    const u32 splits = p.splits;
    const u32 each = all / splits;
    const u32 extra = all % splits;
    k = (split * each + min(u32(split), extra)) * BK;
    steps = each + (split < extra);
  }

  // Stores `COUNT` neighbouring sums, at a row and column counted from the tile's first.
  template <int COUNT>
  INLINE void store(const Operands& p, int down, int across, const Sum* sums) const {
    const int r = row + down;
    const int c = col + across;
    if (r >= int(p.c.rows)) return;
    if (p.splits > 1)
      write<COUNT>(p.partials.at<Sum>(split * p.c.rows + r, c), int(p.c.cols) - c, sums, [](Sum x) { return x; });
    else write<COUNT>(p.c.at<Out>(r, c), int(p.c.cols) - c, sums, [](Sum x) { return Output::narrow(x); });
  }

 private:
  template <int COUNT, class T, class Round>
  static INLINE void write(T* to, int room, const Sum* sums, Round round) {
    struct alignas(COUNT * sizeof(T)) Run {
      T at[COUNT];
    } run;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) run.at[i] = round(sums[i]);
    if (room >= COUNT) {
      *reinterpret_cast<Run*>(to) = run;
    } else {
#pragma unroll
      for (int i = 0; i < COUNT - 1; ++i)
        if (i < room) to[i] = run.at[i];
    }
  }
};
