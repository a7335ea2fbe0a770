// How the warps of a block keep in step.
#pragma once
#include "common/hopper.cuh"

// A value that is the same across the warp. The shuffle tells the compiler so.
INLINE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE int warp_index() { return uniform(threadIdx.x / 32); }

// One arrival for the whole warp.
INLINE void warp_arrive(u32 barrier) {
  __syncwarp();
  if (elect_one()) barrier_arrive(barrier);
}

// A position in a ring of `SIZE` buffers, with the parity of the barrier phases that belong to this lap.
template <int SIZE>
struct Cursor {
  u32 index = 0;
  u32 parity = 0;

  INLINE void advance() {
    if (++index == SIZE) {
      index = 0;
      parity ^= 1;
    }
  }
};

// Ping-pong: the block's first two warpgroups take turns to start their GEMMs, so that one has the tensor cores while
// the other computes exponentials.
struct Turns {
  static constexpr u32 FIRST_BARRIER = 2;  // the whole block has 0, and `sync_first` has 1
  int warpgroup;

  INLINE Turns(int warp) : warpgroup(warp / 4) {
    if (warpgroup == 1) pass();
  }

  INLINE void await() const { named_sync<256>(FIRST_BARRIER + warpgroup); }
  INLINE void pass() const { named_arrive<256>(FIRST_BARRIER + 1 - warpgroup); }
};
