// Rung 6, Hopper's top: warpgroup tensor cores, fed by TMA, in a persistent, warp-specialised kernel.
//
// wgmma reads its operands from shared memory and runs asynchronously, and TMA fills shared memory
// without a thread touching the data. So one producer thread keeps a ring of stages full, and the
// consumer warpgroups do nothing but issue wgmma. Blocks stay resident and walk through the tiles:
// the next tile's loads are in flight while the last is finished, and with LATE_STORE a finished
// tile waits in spare registers and leaves while the tensor cores already work on the next.
//
// The tile and the ring are set as in tma/ring.cuh and tma/persistent.cuh.
//
// SPLIT_K, SHARED_TAIL   see tma/schedule.cuh
// EVICT_C                C is too large to stay in L2, so it should not push the operands out
#include "gemm/tma/shared_tail.cuh"
#include "gemm/wgmma/epilogue.cuh"

// A consumer's sums for one task.
struct Consumer {
  Ring& ring;
  const u32 row;  // its first in the tile
  Accumulators& sums;

  INLINE Consumer(Ring& ring, u32 row, Accumulators& sums) : ring(ring), row(row), sums(sums) {}

#if PROMOTES
  float part[SUMS];
  // Whether a stage's last fragment is added up only in the next stage. That is faster with two, and slower with one.
  static constexpr bool DEFERS = FRAGMENTS > 1;

  INLINE void begin_task() {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SUMS; ++i) sums[i / SUMS][i % SUMS] = 0;
  }

  // Waits for a fragment's partial sums, and adds them. The last fragment hands back its stage.
  INLINE void promote(int fragment) {
    wgmma_wait<0>();
    settle(part);
    if (fragment == FRAGMENTS - 1) ring.release_previous(CLUSTER);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[fragment][i] += part[i];
  }

  INLINE void multiply(bool first) {
    ring.wait();
    if (DEFERS && !first) promote(FRAGMENTS - 1);
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
      if (fragment > 0) promote(fragment - 1);
      start_part(part, ring, row + fragment * 64);
    }
    ring.advance();
    if (!DEFERS) promote(FRAGMENTS - 1);
  }

  INLINE void end_task() {
    if (DEFERS) promote(FRAGMENTS - 1);
  }
#else
  INLINE void begin_task() {}

  // Multiplies the current stage, and hands back the one before it unless this is a task's `first`.
  INLINE void multiply(bool first) {
    ring.wait();
    start_stage(sums, ring, row, first);
    // One group stays in flight, so the tensor cores never wait for this thread.
    wgmma_wait<1>();
    if (!first) ring.release_previous(CLUSTER);
    ring.advance();
  }

  INLINE void end_task() {
    wgmma_wait<0>();
    ring.release_previous(CLUSTER);
#pragma unroll
    for (auto& fragment : sums) settle(fragment);
  }
#endif

  INLINE void scale(float factor) {
#pragma unroll
    for (int i = 0; i < FRAGMENTS * SUMS; ++i) sums[i / SUMS][i % SUMS] *= factor;
  }
};

// Multiplies a task's `depth` stages. With LATE_STORE, the epilogue of a tile that is `waiting` runs between them.
INLINE void main_loop(Consumer& consumer, int depth, TileEpilogue& epilogue, bool waiting) {
  int k = 0;
  if constexpr (LATE_STORE) {
    // The host sets LATE_STORE only where every task is at least EPILOGUE_STEPS stages deep.
    // All blocks finish their tiles together, so an activation's traffic is spread over the whole task.
    const int stride = FUSED ? depth / EPILOGUE_STEPS : 1;
    const auto stages = [&](bool first) {
      if (first) {
        consumer.multiply(true);
        ++k;
      }
#pragma unroll 1
      for (int left = first ? 0 : stride; left > 0; --left, ++k) consumer.multiply(false);
    };
    epilogue.run(waiting, stages, [](int) {});
  } else if constexpr (PROMOTES && FRAGMENTS > 1) {
    consumer.multiply(true);
    ++k;
  }
#pragma unroll 1
  for (; k < depth; ++k) consumer.multiply(!PROMOTES && k == 0);
}

// A consumer warp: multiplies and stores its rows of each tile, from `task` to the block's last.
INLINE void consume(Ring& ring, TileEpilogue& epilogue, const Matrix& partials, u32* flags, int warp,
                    const Tasks& tasks, Task task, float scale) {
  const int consumer_row = warp / 4 * FRAGMENTS * 64;
  Accumulators sums;
  Consumer consumer(ring, consumer_row, sums);
  Finished& finished = epilogue.tile;
  bool waiting = false;  // whether `finished` has yet to be stored

  for (u32 turn = 0; task.role != DONE;) {
    consumer.begin_task();
    main_loop(consumer, task.depth, epilogue, waiting);
    // The next task's divisions are hidden behind the last wgmma.
    const Task done = task;
    task = tasks.nth(++turn);
    consumer.end_task();
    if constexpr (SCALED) consumer.scale(scale);

    const int row = tasks.row_of(done) + consumer_row + warp % 4 * 16;
    const int col = tasks.col_of(done);
    if constexpr (SPLIT_K) {
      store_split(sums, partials, done.slot, row, col);
    } else {
      share_sums(sums, tasks, done, partials.data, flags);
      finished.row = row;
      finished.col = col;
      waiting = LATE_STORE && done.role != HELPER && task.role != DONE;
      if (done.role != HELPER && !waiting)
        epilogue.run(true, [](bool) {}, [&](int chunk) { finished.take(sums, chunk); });
#pragma unroll
      for (int chunk = 0; LATE_STORE && chunk < CHUNKS; ++chunk) finished.take(sums, chunk);
    }
  }
  epilogue.staging.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    CLUSTER_DIMS gemm_wgmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                            const __grid_constant__ TensorMap c, const Schedule schedule, const Matrix partials,
                            u32* flags, const __grid_constant__ Matrix z, const __grid_constant__ Matrix target,
                            const float* inverse_scale_a, const float* inverse_scale_b, u32* maximum,
                            const __grid_constant__ Signals signals) {
  extern __shared__ __align__(1024) u8 shared[];
  const u32 staging_base = shared_address(shared) + STAGES * STAGE_BYTES;
  Ring ring{shared_address(shared), staging_base + CONSUMER_WARPS * STAGING_BYTES, STAGES};
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Tasks tasks{schedule, signals, CLUSTER > 1 ? int(rank_in_cluster()) : 0};

  if (warp == CONSUMER_WARPS && elect_one()) prefetch_map(c);
  const Task first = start_block(ring, a, b, tasks, warp);

  if (warp >= CONSUMER_WARPS) {
    take_producer_registers();
    if (warp == CONSUMER_WARPS && elect_one()) produce(ring, a, b, tasks, first);
  } else {
    take_consumer_registers();
    TileEpilogue epilogue{c, z, target, signals, {staging_base + warp * STAGING_BYTES}};
    consume(ring, epilogue, partials, flags, warp, tasks, first, SCALED ? *inverse_scale_a * *inverse_scale_b : 1);
    if constexpr (SCALED && FUSED) epilogue.largest.raise_from_warp(maximum);
  }
}
