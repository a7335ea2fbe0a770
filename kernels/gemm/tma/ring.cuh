// The ring of shared-memory stages between a block's producer and its consumers.
//
// A stage holds 128 bytes of K for the tile's rows of A and columns of B. Its `full` barrier
// completes when TMA has delivered them, and its `empty` barrier when every consumer warp that
// shares the loads has finished reading.
//
// BM, BN               the tile
// CONSUMERS            warpgroups that share its rows
// CONSUMER_REGISTERS   what the consumers raise their registers to, at the producer's cost; or 0
#pragma once
#include "common/gemm.cuh"
#include "common/hopper.cuh"

constexpr int BK = 128 / sizeof(In);
constexpr int CONSUMER_WARPS = 4 * CONSUMERS;
// Registers move between whole warpgroups only. Otherwise one producer warp is enough.
constexpr int THREADS = 128 * CONSUMERS + (CONSUMER_REGISTERS ? 128 : 32);
// An operand that is not K-major arrives in square boxes of BK elements, so the last may reach past the tile.
constexpr int B_ROWS = B_K_MAJOR ? BN : (BN + BK - 1) / BK * BK;
constexpr u32 A_BYTES = BM * 128;
constexpr u32 STAGE_BYTES = (BM + B_ROWS) * 128;

INLINE void take_producer_registers() {
  if constexpr (CONSUMER_REGISTERS > 0) lower_registers<(CONSUMERS > 2 ? 32 : 40)>();
}

INLINE void take_consumer_registers() {
  if constexpr (CONSUMER_REGISTERS > 0) raise_registers<CONSUMER_REGISTERS>();
}

// A tile's rows of A or columns of B: the first, and how many the whole operand has.
struct Side {
  int first, extent;

  // TMA is slow on a box that lies wholly outside its matrix. No result from such a box is stored, so any other will
  // do.
  INLINE int box_at(int offset) const { return first + offset < extent ? first + offset : 0; }
};

// Visits the boxes that hold `SIDE` rows of A or columns of B, and one stage of K from `k`, all but their first `skip`
// rows as they are stored. Each comes with its offset in shared memory, and its row and column in the matrix.
template <bool K_MAJOR, int SIDE, class Visit>
INLINE void each_box(Side side, int k, int skip, Visit visit) {
  if constexpr (K_MAJOR) {
    visit(skip * 128, side.box_at(skip), k);
  } else {
    // The producer has too few registers for the coordinates of all the boxes of a wide type.
#pragma unroll 4
    for (int box = 0; box < SIDE; box += BK) visit((box + skip) * 128, k + skip, side.box_at(box));
  }
}

// Where an operand's stage holds a term of a row of A or a column of B, under TMA's swizzle.
template <bool K_MAJOR>
INLINE u32 offset_in_stage(u32 side, u32 term) {
  const u32 row = K_MAJOR ? side : side / BK * BK + term;
  const u32 col = K_MAJOR ? term : side % BK;
  return row * 128 + (col * u32(sizeof(In)) ^ row % 8 * 16);
}

struct Ring {
  u32 base, barriers, stages;
  u32 index = 0;
  u32 parity = 0;

  INLINE u32 a() const { return base + index * STAGE_BYTES; }
  INLINE u32 b() const { return a() + A_BYTES; }
  INLINE u32 full(u32 stage) const { return barriers + 16 * stage; }
  INLINE u32 empty(u32 stage) const { return full(stage) + 8; }
  INLINE u32 previous() const { return (index == 0 ? stages : index) - 1; }

  // `sharers` is the number of blocks whose consumers hand each stage back.
  INLINE void init(u32 sharers) const {
    for (int stage = 0; stage < stages; ++stage) {
      barrier_init(full(stage), 1);
      barrier_init(empty(stage), CONSUMER_WARPS * sharers);
    }
    publish_barriers();
  }

  INLINE void advance() {
    if (++index == stages) {
      index = 0;
      parity ^= 1;
    }
  }

  // Producer: waits until the current stage can be overwritten.
  INLINE void wait_until_empty() const { barrier_wait(empty(index), parity ^ 1); }

  // Consumer: waits for the current stage.
  INLINE void wait() const { barrier_wait(full(index), parity); }

  // Consumer: hands the stage before the current one back to `sharers` blocks of the cluster, from `first`.
  INLINE void release_previous(u32 sharers, u32 first = 0) const {
    const u32 lane = threadIdx.x % 32;
    if (sharers == 1) {
      if (lane == 0) barrier_arrive(empty(previous()));
    } else {
      if (lane < sharers) barrier_arrive_in(empty(previous()), first + lane);
    }
  }
};
