// Which tiles, and which part of K, each cluster of a persistent grid computes.
//
// Clusters take whole tiles in waves. Two things keep SMs from idling:
// - Split-K, for few tiles: each of `splits` parts of K is a task, and another kernel adds them up.
// - A shared tail, for a last wave that is partly empty: the clusters without a tile compute the end
//   of K for those with one. Owners and helpers each stay in step along K, so they still share L2.
#pragma once
#include "common/gemm.cuh"

// Laid out as the host's `Schedule`. Tiles are counted in clusters, and K in stages.
struct Schedule {
  u32 rows, cols;  // of C
  u32 tiles_m, tiles_n, group, depth;
  u32 splits;
  u32 tail_tiles, tail_parts, tail_depth;  // each tail tile gets `tail_parts` helpers' `tail_depth`
  u32 admits_next;                         // the next kernel may start early
};

enum Role { DONE, WHOLE, OWNER, HELPER };

struct Task {
  Role role;
  Tile tile;
  int first, depth;
  int slot;  // the split; or a helper's place in the workspace; or that of an owner's first helper
};

INLINE Task nth_task(const Schedule& s, u32 worker, u32 workers, u32 turn) {
  const u32 tiles = s.tiles_m * s.tiles_n;
  const u32 whole = tiles * s.splits - s.tail_tiles;
  const auto tile = [&](u32 index) { return nth_tile(index, s.tiles_m, s.tiles_n, s.group); };
  const u32 index = worker + turn * workers;
  if (index < whole) {
    if (!SPLIT_K) return {WHOLE, tile(index), 0, int(s.depth), 0};
    const u32 split = index / tiles;
    const int first = u64(s.depth) * split / s.splits;
    const int end = u64(s.depth) * (split + 1) / s.splits;
    return {WHOLE, tile(index % tiles), first, end - first, int(split)};
  }
  if (SHARED_TAIL) {
    // Helpers have the lowest numbers, so they are resident before any owner can wait for them.
    const u32 helpers = workers - s.tail_tiles;
    const u32 tail_turn = turn - whole / workers;
    const int owned = s.depth - s.tail_parts * s.tail_depth;
    if (worker >= helpers) {
      if (tail_turn == 0) return {OWNER, tile(whole + worker - helpers), 0, owned, int(worker - helpers)};
    } else if (const u32 slot = worker + tail_turn * helpers; slot < s.tail_tiles * s.tail_parts) {
      const int first = owned + slot / s.tail_tiles * s.tail_depth;
      return {HELPER, tile(whole + slot % s.tail_tiles), first, int(s.tail_depth), int(slot)};
    }
  }
  return {DONE};
}
