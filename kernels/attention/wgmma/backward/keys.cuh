// The two key warpgroups. Each keeps dK and dV of 64 keys in registers.
//
// They compute the scores transposed, a row for each key, so P and dS go into dV += P^T dO and dK += dS^T Q straight
// from the registers. dK and dV leave room for one more tile of sums, so P is rounded before dP takes the scores'
// place.
#pragma once
#include "attention/wgmma/backward/buffers.cuh"

// Calls `apply` with the number of each of a thread's sums, and the statistic of that sum's query.
template <class Apply>
INLINE void with_statistic(const float (&values)[TOKENS], Apply apply) {
#pragma unroll
  for (int j = 0; j < TOKENS / 16; ++j) {
    const auto four = read_shared<Vector<float>>(shared_address(values) + 64 * j + threadIdx.x % 4 * 16);
#pragma unroll
    for (int i = 0; i < 8; ++i) apply(8 * j + i, four.at[i / 4 * 2 + i % 2]);
  }
}

struct KeyWarp {
  int warp;
  Turns turns;
  Stage stage;
  Handover handover;
  Sums<HEAD_DIM> dk, dv;

  INLINE KeyWarp(int warp) : warp(warp), turns(warp) {
    clear(dk);
    clear(dv);
  }

  INLINE void run(const Task& task) {
    // The second warpgroup's keys all come after the block's earliest tile of queries.
    const int unseen = warp / 4 * task.heads;
    const int steps = task.steps - unseen;
    const int first_diagonal = task.ascends ? 0 : steps - task.heads;
    barrier_wait(keys_full(), 0);
    skip(task.ascends ? unseen : 0);
#pragma unroll 1
    for (int i = 0; i < steps; ++i, stage.advance(), handover.advance()) step(u32(i - first_diagonal) < task.heads);
    settle(dk);
    settle(dv);
    skip(task.ascends ? 0 : unseen);
  }

  // Stores dK and dV, or adds them to the scratch if other blocks have more heads of the group.
  INLINE void store(const Task& task, const Scratch& scratch, const TensorMap& dk_map, const TensorMap& dv_map) const {
    // They leave through the stages, which the other warpgroup may still be reading.
    sync_first<32 * KEY_WARPS>();
    const u32 staging = shared_address(shared->stages) + warp * sizeof(WarpSums);
    const Place place{task.keys.sequence, task.keys.head, task.keys.row + 16 * warp};
    if (place.row >= scratch.seq_len) return;
    if (scratch.dk) {
      add_rows(dv, staging, scratch.dv[scratch.key_tile(place)].warps[warp % 4].at[0]);
      await_staging();
      add_rows(dk, staging, scratch.dk[scratch.key_tile(place)].warps[warp % 4].at[0]);
    } else {
      store_rows(dv, 1, 1, {staging}, dv_map, place);
      store_rows(dk, SCALE, SCALE, {staging + Staging::BYTES}, dk_map, place);
    }
    await_staging();
  }

 private:
  INLINE void skip(int steps) {
#pragma unroll 1
    for (; steps > 0; --steps, stage.advance(), handover.advance()) {
      turns.await();
      turns.pass();
      handover.wait_until_empty();
      warp_arrive(handover.full());
    }
  }

  INLINE void step(bool diagonal) {
    barrier_wait(stage.full(), stage.parity);
    Sums<TOKENS> scores;
    start_transposed(scores, k_tile(), stage.q());
    wgmma_wait<0>();
    settle(scores);
    if (diagonal) mask(scores);
    with_statistic(stage.statistics().log2_sum_exp,
                   [&](int i, float log) { scores[i] = exp2_approx(fmaf(scores[i], SCALE * LOG2_E, -log)); });
    Rounded<TOKENS> p;
    p.take(scores);

    Sums<TOKENS> dp;
    turns.await();
    start_transposed(dp, v_tile(), stage.d_o());
    start_adding(dv, p, stage.d_o());
    turns.pass();
    handover.wait_until_empty();
    wgmma_wait<1>();
    settle(dp);
    with_statistic(stage.statistics().delta, [&](int i, float delta) { dp[i] = p.widened(i) * (dp[i] - delta); });
    wgmma_wait<0>();

    Rounded<TOKENS> ds;
    ds.take(dp);
    ds.write(handover.tile().from_row(16 * warp));
    start_adding(dk, ds, stage.q());
    fence_for_tma();
    warp_arrive(handover.full());
    wgmma_wait<0>();
  }

  // Starts sums = keys queries^T, for the warpgroup's rows of `keys`.
  INLINE void start_transposed(Sums<TOKENS>& sums, Tile<KEYS> keys, Tile<TOKENS> queries) const {
    const Tile<KEYS> own = keys.from_row(warp / 4 * 64);
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; ++i)
      wgmma<OVER_COLUMNS, OVER_COLUMNS>(sums, own.columns(i), queries.columns(i), i > 0);
    wgmma_commit();
  }

  // Removes the queries that come before their keys.
  INLINE void mask(Sums<TOKENS>& scores) const {
    const int first = warp % 4 * 16 + row_of(0) - col_of(0);
#pragma unroll
    for (int i = 0; i < TOKENS / 2; ++i)
      if (right_of_first(i) < first) scores[i] = minus_infinity();
  }
};
