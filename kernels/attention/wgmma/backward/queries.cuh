// The query warpgroup. It multiplies each step's dS by K, and adds that share of dQ to the scratch. One of its threads
// also starts the block's loads.
#pragma once
#include "attention/wgmma/backward/buffers.cuh"

// Every warp keeps count of the loads, so that the counts stay in uniform registers.
struct Loader {
  const TensorMap& q;
  const TensorMap& d_o;
  const Scratch& scratch;
  const Task& task;
  bool issues;

  Place queries = task.first;
  int left = task.steps;
  Stage stage;

  INLINE void load_next_step() {
    if (issues && left > 0 && elect_one()) {
      barrier_expect(stage.full(), 2 * Tile<TOKENS>::BYTES + sizeof(Statistics));
      stage.q().load(q, queries, stage.full());
      stage.d_o().load(d_o, queries, stage.full());
      bulk_load(shared_address(&stage.statistics()), &scratch.statistics[scratch.query_tile(queries)],
                sizeof(Statistics), stage.full());
    }
    --left;
    stage.advance();
    task.advance(queries);
  }
};

// dq = dS K, over the block's first `DEPTH` keys and one box of K's columns.
template <int DEPTH>
INLINE void multiply_by_keys(Sums<64>& dq, ScoreTile ds, int box) {
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < DEPTH / 16; ++i) wgmma<OVER_ROWS, OVER_ROWS>(dq, ds.rows(i), k_tile().box(box).rows(i), i > 0);
  wgmma_commit();
  wgmma_wait<0>();
  settle(dq);
}

INLINE void run_query_warp(Loader& loader, const Scratch& scratch, const Task& task, int warp) {
#pragma unroll 1
  for (int step = 0; step < STAGES - 1; ++step) loader.load_next_step();
  barrier_wait(keys_full(), 0);
  Handover handover;
  Place queries = task.first;
#pragma unroll 1
  for (int left = task.steps; left > 0; --left, handover.advance(), task.advance(queries)) {
    barrier_wait(handover.full(), handover.parity);
    loader.load_next_step();
    WarpSums& sums = scratch.dq[scratch.query_tile(queries)].warps[warp];
    // This warpgroup has 88 registers, and ptxas needs 90 for a wgmma of 128 columns.
    constexpr int BOXES = HEAD_DIM / 64;
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
      Sums<64> dq;
      if (queries.row == task.keys.row) multiply_by_keys<KEYS / 2>(dq, handover.tile(), box);
      else multiply_by_keys<KEYS>(dq, handover.tile(), box);
      if (box == BOXES - 1) warp_arrive(handover.empty());
      await_staging<BOXES - 1>();
      add_rows(dq, shared_address(shared->dq.warps[warp].at[8 * box]), sums.at[8 * box]);
    }
  }
  await_staging();
}
