// Split-K in one launch. Every block of a tile leaves its sums where the others can read them, and then adds up and
// stores its own share of the tile. The order of the sum is fixed, so the result repeats bit for bit.
#pragma once
#include "gemm/one_tile/output.cuh"

// The blocks are in one cluster, and read each other's shared memory. This is the quicker way.
struct ThroughCluster {
  u32 shared;
  u32 first_rank, rank_stride;

  INLINE void exchange() const {
    cluster_publish();
    cluster_wait();
  }
  INLINE float4 read(u32 split, u32 offset) const {
    return read_shared_of(first_rank + split * rank_stride, shared + offset);
  }
  // A block stays until the others have read its sums.
  INLINE void finish() const { cluster_sync(); }
};

// The blocks copy their sums to a workspace. This takes any number of splits, and leaves the cluster to multicast.
// A tile's blocks wait for each other, so the host uses it only where the whole grid is resident at once.
struct ThroughL2 {
  static constexpr u32 TILE_BYTES = OutputTile::ROWS * OutputTile::SUMS_PITCH;
  u32 shared, bytes;
  u8* partials;  // the tile's, one split after another
  u32* count;    // rises to `splits` as the blocks arrive, and wraps to zero as they leave
  u32 own, splits;

  INLINE void exchange() const {
    fence_for_tma();
    sync_first<CONSUMER_THREADS>();
    if (threadIdx.x < 32) {
      if (elect_one()) {
        if (bytes > 0) bulk_store(partials + own * TILE_BYTES, shared, bytes);
        tma_store_complete();
        increment_release(count);
      }
      await_count(count, splits);
    }
    sync_first<CONSUMER_THREADS>();
    if (threadIdx.x == 0) atomicInc(count, 2 * splits - 1);
  }

  INLINE float4 read(u32 split, u32 offset) const {
    return __ldcg(reinterpret_cast<const float4*>(partials + split * TILE_BYTES + offset));
  }
  INLINE void finish() const {}
};

using Part = Vector<Sum>;

INLINE Part as_part(float4 bits) {
  Part part;
  memcpy(&part, &bits, sizeof(part));
  return part;
}

#if DTYPE == FP64 || DTYPE == TF32
INLINE Part rounded(Part sums) { return sums; }
#else
INLINE uint2 rounded(Part sums) { return {Output::pack(sums.at[0], sums.at[1]), Output::pack(sums.at[2], sums.at[3])}; }
#endif

// Adds up the `own` share of a tile. Each thread has eight loads in flight, from `AT_ONCE` splits.
template <int AT_ONCE, class Route>
INLINE void add_up(const OutputTile& tile, const Route& route, u32 own, u32 splits) {
  constexpr int ACROSS = OutputTile::COLS / Part::SIZE;
  constexpr int BATCH = 8 / AT_ONCE;
  const int stride = splits * CONSUMER_THREADS;
  const int end = tile.rows * ACROSS;
  // Neighbouring warps are in different blocks, so that all blocks share even a short tile.
  const int start = (threadIdx.x / 32 * splits + own) * 32 + threadIdx.x % 32;
#pragma unroll 1
  for (int first = start; first < end; first += BATCH * stride) {
    Part totals[BATCH] = {};
#pragma unroll 1
    for (u32 done = 0; done < (BATCH > 1 ? 1 : splits); done += AT_ONCE) {
      Part parts[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const u32 index = first + i / AT_ONCE * stride;
        const u32 split = done + i % AT_ONCE;
        if (split < splits && index < end)
          parts[i] = as_part(route.read(split, index / ACROSS * OutputTile::SUMS_PITCH + index % ACROSS * 16));
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) {
#pragma unroll
        for (int e = 0; e < Part::SIZE; ++e) totals[i / AT_ONCE].at[e] += parts[i].at[e];
      }
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) tile.write(first + i * stride, rounded(totals[i]));
  }
}

// All consumers of all the splits, once each block has called `OutputTile::stage_sums`.
template <class Route>
INLINE void add_up_and_store(const OutputTile& tile, const Route& route, u32 own, u32 splits) {
  route.exchange();
  if (splits <= 2) add_up<2>(tile, route, own, splits);
  else if (splits <= 4) add_up<4>(tile, route, own, splits);
  else add_up<8>(tile, route, own, splits);
  route.finish();
}
