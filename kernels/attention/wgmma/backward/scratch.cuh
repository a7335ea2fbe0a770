// What the backward pass's three kernels hand to each other. Both kinds of scratch come in tiles of 64 tokens of one
// head, and a sequence's last tile is whole.
#pragma once
#include "attention/wgmma/fragment.cuh"

constexpr int TOKENS = 64;

// What a tile of queries needs besides Q and dO. Each array is in the order in which the threads read it.
struct Statistics {
  float log2_sum_exp[TOKENS];
  float delta[TOKENS];  // the sum over a row of O times dO

  // Where a query's values are. Those of a thread's sums 8j to 8j+7 are the four at 16j + 4 (lane % 4).
  static INLINE int position(int query) { return query / 16 * 16 + query % 8 / 2 * 4 + query / 8 % 2 * 2 + query % 2; }
};

// A warp's 16 rows of a gradient that several blocks add to, in fp32 and in the order of its registers.
struct WarpSums {
  float4 at[HEAD_DIM / 8][32];
};

struct TileSums {
  WarpSums warps[4];
};

// Laid out as the host's `Scratch`.
struct Scratch {
  Statistics* statistics;
  TileSums* dq;
  TileSums* dk;  // null where one block has all of a KV head's query heads
  TileSums* dv;
  u32 seq_len, tiles;  // of a sequence
  u32 heads, kv_heads;

  INLINE u32 query_tile(Place place) const {
    return (place.sequence * tiles + place.row / TOKENS) * heads + place.head;
  }

  INLINE u32 key_tile(Place place) const {
    return (place.sequence * tiles + place.row / TOKENS) * kv_heads + place.head;
  }

  // The inverse of `query_tile`.
  INLINE Place place_of(u32 tile) const {
    return {int(tile / heads / tiles), int(tile % heads), int(tile / heads % tiles * TOKENS)};
  }
};

// Starts to add a warp's sums to part of a `WarpSums`, by way of shared memory that no earlier store still reads.
template <int COUNT>
INLINE void add_rows(const float (&sums)[COUNT], u32 staging, float4* to) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 4)
    store_shared(staging + i * 128 + threadIdx.x % 32 * 16, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
  fence_for_tma();
  __syncwarp();
  if (elect_one()) bulk_add(&to->x, staging, 32 * sizeof(sums));
}
