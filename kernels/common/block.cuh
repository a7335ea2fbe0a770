// For the rungs below wgmma: which tile a block has, and how its results are stored.
//
// Most blocks compute one whole tile. With stream-K, the grid starts with blocks that share some tiles evenly: the
// steps of those tiles lie end to end on a line, and each block takes an equal stretch of it. A block works backwards
// from the end of its stretch. So it first gives away the sums of a tile that it cannot finish, and waits only for
// blocks with lower numbers, which have started. The order of every sum is fixed, and results repeat bit for bit.
//
// BM, BN, BK   the tile, and the terms of K in one step
// THREADS      threads in a block
// STREAM_K     whether any tiles are shared
#pragma once
#include "common/handover.cuh"
#include "common/signals.cuh"

// Every such kernel's argument.
struct Operands {
  Matrix a, b, c;
  void* workspace;  // room for a tile's sums from each block that shares
  u32* flags;
  u32 shared_tiles, sharers;
  u32 span;         // steps that a tile takes up on the line: all of K, and some empty ones to align the stretches
  u32 stretch;      // steps for each block
  u32 first_block;  // of this launch, where a GEMM that leaves SMs free takes several

  INLINE int depth() const { return A_K_MAJOR ? a.cols : a.rows; }
  INLINE u32 block() const { return first_block + blockIdx.x; }
  INLINE bool block_shares() const { return STREAM_K && block() < sharers; }
};

// A block's present work: some steps of one tile.
struct Block {
  int row, col;  // of the tile's first element
  int k, steps;  // the first term, and how many steps of BK
  u32 end;       // on the line

  INLINE Block(const Operands& p, const Signals& signals = {}) {
    end = min((p.block() + 1) * p.stretch, p.shared_tiles * p.span);
    locate(p, signals);
  }

  // Moves on to the tile before this one on the line, if the block's stretch reaches into it.
  INLINE bool advance(const Operands& p) {
    if (!p.block_shares()) return false;
    end = tile_start(p);
    if (end <= p.block() * p.stretch) return false;
    locate(p, {});
    // Shared memory is about to be filled again.
    __syncthreads();
    return true;
  }

  // Gives the sums away, or adds those of the blocks before. Returns whether they are now the tile's, to be stored.
  template <int ROWS, int COLS>
  INLINE bool complete(const Operands& p, Sum (&sums)[ROWS][COLS]) const {
    if (!p.block_shares()) return true;
    const auto handover = [&](u32 block) {
      return Handover<ROWS, COLS>(p.workspace, p.flags, block * (THREADS / 32) + threadIdx.x / 32);
    };
    if (end < tile_start(p) + p.span) {
      handover(p.block()).give(sums);
      return false;
    }
    const u32 first = tile_start(p) / p.stretch;
#pragma unroll 1
    for (u32 giver = first; giver < p.block(); giver += 32)
      handover(min(giver + threadIdx.x % 32, p.block() - 1)).await();
    // A small tile has the registers to fetch several givers' sums at once.
    constexpr int AT_ONCE = (32 + ROWS * COLS - 1) / (ROWS * COLS);
#pragma unroll AT_ONCE
    for (u32 giver = first; giver < p.block(); ++giver) handover(giver).add_to(sums);
    return true;
  }

  // Stores `COUNT` neighbouring sums, at a row and column counted from the tile's first.
  template <int COUNT>
  INLINE void store(const Operands& p, int down, int across, const Sum* sums) const {
    if (row + down >= int(p.c.rows)) return;
    Out* const to = p.c.at<Out>(row + down, col + across);
    const int room = int(p.c.cols) - col - across;
    struct alignas(COUNT * sizeof(Out)) Run {
      Out at[COUNT];
    } run;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) run.at[i] = Output::narrow(sums[i]);
    if (room >= COUNT) {
      *reinterpret_cast<Run*>(to) = run;
    } else {
#pragma unroll
      for (int i = 0; i < COUNT - 1; ++i)
        if (i < room) to[i] = run.at[i];
    }
  }

 private:
  INLINE u32 tile_start(const Operands& p) const { return (end - 1) / p.span * p.span; }

  INLINE void locate(const Operands& p, const Signals& signals) {
    u32 index = p.block() - p.sharers + p.shared_tiles;
    u32 first = 0;
    u32 last = (p.depth() + BK - 1) / BK;
    if (p.block_shares()) {
      index = tile_start(p) / p.span;
      first = max(p.block() * p.stretch, tile_start(p)) - tile_start(p);
      last = min(last, end - tile_start(p));
    }
    const u32 group = SIGNALLED ? signals.band : 2048 / BM;
    const Tile tile = signals.reorder(nth_tile(index, (p.c.rows + BM - 1) / BM, (p.c.cols + BN - 1) / BN, group));
    row = tile.m * BM;
    col = tile.n * BN;
    k = first * BK;
    steps = last - first;
  }
};
