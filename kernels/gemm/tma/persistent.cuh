// What the persistent kernels share: a block's tasks, its start, and its producer thread.
//
// STAGES                 the depth of the ring
// CLUSTER_M, CLUSTER_N   blocks that share their loads by multicast
// A_ROWS                 the rows of A to load; past them the tile is outside C
#pragma once
#include "common/signals.cuh"
#include "gemm/tma/ring.cuh"
#include "gemm/tma/schedule.cuh"

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N;

#if CLUSTER_M * CLUSTER_N > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif

// This block's tasks, and where their tiles start in C.
struct Tasks {
  const Schedule& schedule;
  const Signals& signals;
  int block;  // within its cluster

  INLINE Tile place() const { return {block % CLUSTER_M, block / CLUSTER_M}; }

  INLINE Task nth(u32 turn) const {
    Task task = nth_task(schedule, blockIdx.x / CLUSTER, gridDim.x / CLUSTER, turn);
    task.tile = signals.reorder(task.tile);
    return task;
  }

  INLINE int row_of(const Task& task) const { return (task.tile.m * CLUSTER_M + place().m) * BM; }
  INLINE int col_of(const Task& task) const { return (task.tile.n * CLUSTER_N + place().n) * BN; }
};

// Each block loads its part of an operand and multicasts it to `blocks`, so L2 is read once for all of them.
template <bool K_MAJOR, int SIDE, int SHARERS>
INLINE void load_operand(u32 to, const TensorMap& map, Side side, int k, u32 barrier, int part, u16 blocks) {
  each_box<K_MAJOR, SIDE>(side, k, part * ((K_MAJOR ? SIDE : BK) / SHARERS), [&](u32 offset, int row, int col) {
    if constexpr (SHARERS > 1) tma_multicast(to + offset, map, row, col, barrier, blocks);
    else tma_load(to + offset, map, row, col, barrier);
  });
}

// Fills the next stage for a tile. `place` is the block's in its cluster.
INLINE void load_stage(Ring& ring, const TensorMap& a, const TensorMap& b, Side rows, Side cols, int k, Tile place) {
  u16 same_rows = 0;
  for (int n = 0; n < CLUSTER_N; ++n) same_rows |= 1 << (place.m + n * CLUSTER_M);
  const u16 same_cols = ((1 << CLUSTER_M) - 1) << (place.n * CLUSTER_M);
  const u32 full = ring.full(ring.index);
  ring.wait_until_empty();
  barrier_expect(full, (A_ROWS + B_ROWS) * 128);
  load_operand<A_K_MAJOR, A_ROWS, CLUSTER_N>(ring.a(), a, rows, k, full, place.n, same_rows);
  load_operand<B_K_MAJOR, B_ROWS, CLUSTER_M>(ring.b(), b, cols, k, full, place.m, same_cols);
  ring.advance();
}

// All threads: sets the ring up, waits for the previous kernel, and returns the block's first task.
INLINE Task start_block(const Ring& ring, const TensorMap& a, const TensorMap& b, const Tasks& tasks, int warp) {
  if (warp == CONSUMER_WARPS && elect_one()) {
    prefetch_map(a);
    prefetch_map(b);
    ring.init(CLUSTER);
  }
  const Task first = tasks.nth(0);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_sync();
  await_previous_kernel(tasks.schedule.admits_next);
  return first;
}

// The producer thread: keeps the ring full, from `task` to the block's last.
INLINE void produce(Ring& ring, const TensorMap& a, const TensorMap& b, const Tasks& tasks, Task task) {
  for (u32 turn = 0; task.role != DONE; task = tasks.nth(++turn)) {
    if constexpr (SIGNALLED) {
      tasks.signals.await(tasks.row_of(task));
      fence_global_for_tma();
    }
    // Every other wave runs through K backwards, starting on what the last one left in L2.
    const int step = turn % 2 ? -1 : 1;
    int k = step > 0 ? task.first : task.first + task.depth - 1;
#pragma unroll 1
    for (int left = task.depth; left > 0; --left, k += step) {
      load_stage(ring, a, b, {tasks.row_of(task), int(tasks.schedule.rows)},
                 {tasks.col_of(task), int(tasks.schedule.cols)}, k * BK, tasks.place());
    }
  }
  // A block must outlive the other blocks' arrivals on its barriers.
  for (int stage = 0; CLUSTER > 1 && stage < STAGES; ++stage, ring.advance()) ring.wait_until_empty();
}
