// The backward pass's shared memory, and the barriers by which its warpgroups hand buffers to each other.
//
// SHARED_BYTES   what the host gives each block
#pragma once
#include "attention/wgmma/backward/task.cuh"

constexpr int KEY_WARPS = 8;
constexpr int QUERY_WARPS = 4;
constexpr int STAGES = 3;

// dS, transposed: a row for each key.
using ScoreTile = Tile<KEYS, TOKENS>;

struct Shared {
  u8 k[Tile<KEYS>::BYTES], v[Tile<KEYS>::BYTES];
  struct {
    u8 q[Tile<TOKENS>::BYTES], d_o[Tile<TOKENS>::BYTES];
  } stages[STAGES];
  u8 ds[2][ScoreTile::BYTES];
  TileSums dq;
  Statistics statistics[STAGES];
  u64 keys_full, stage_full[STAGES], ds_full[2], ds_empty[2];
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

INLINE Tile<KEYS> k_tile() { return {shared_address(shared->k)}; }
INLINE Tile<KEYS> v_tile() { return {shared_address(shared->v)}; }
INLINE u32 keys_full() { return shared_address(&shared->keys_full); }

// The ring of the steps' inputs. It needs no barrier for an empty stage: when a step's dS is full, every warp has
// finished with the stage of the step before.
struct Stage : Cursor<STAGES> {
  INLINE Tile<TOKENS> q() const { return {shared_address(shared->stages[index].q)}; }
  INLINE Tile<TOKENS> d_o() const { return {shared_address(shared->stages[index].d_o)}; }
  INLINE Statistics& statistics() const { return shared->statistics[index]; }
  INLINE u32 full() const { return shared_address(&shared->stage_full[index]); }
};

// The ring in which dS passes from the key warps to the query warps.
struct Handover : Cursor<2> {
  INLINE ScoreTile tile() const { return {shared_address(shared->ds[index])}; }
  INLINE u32 full() const { return shared_address(&shared->ds_full[index]); }
  INLINE u32 empty() const { return shared_address(&shared->ds_empty[index]); }

  INLINE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }
};

INLINE void init_barriers() {
  barrier_init(keys_full(), 1);
  for (Stage stage; stage.parity == 0; stage.advance()) barrier_init(stage.full(), 1);
  for (Handover handover; handover.parity == 0; handover.advance()) {
    barrier_init(handover.full(), KEY_WARPS);
    barrier_init(handover.empty(), QUERY_WARPS);
  }
  publish_barriers();
}
