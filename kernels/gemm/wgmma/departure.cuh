// All that happens to a warp's finished tile, cut into beats. With LATE_STORE one beat runs behind
// each stage of the next tile, so none may take longer than a stage.
//
// ACTIVATE   C is Z: each staged chunk is also read back, activated and stored as H.
// GRADIENT   C is dH, and is not stored: it meets Z, fetched a beat ahead, and leaves as dZ.
// BEATS      as the host has counted them
#pragma once
#include "common/activation.cuh"
#include "common/flow.cuh"
#include "gemm/wgmma/epilogue.cuh"

// A lane takes two vectors of Z a beat, and a warp whole rows of a chunk.
constexpr int SPREAD = GRADIENT ? FOLD : 1, LANES_ACROSS = 8 * SPREAD;
constexpr int BEATS_A_CHUNK = ACTIVATE || GRADIENT ? 2 * SPREAD : 1;
// A flow counts the tile two beats after its last store, which has completed by then.
static_assert(BEATS == CHUNKS * BEATS_A_CHUNK + GRADIENT + 2 * FLOW);
static_assert(!(ACTIVATE || GRADIENT) || (CHUNK_BYTES == 128 && sizeof(Out) == 2));

struct Departure {
  const TensorMap& c;
  const Matrix &z, &target;
  const Flow& flow;
  Staging staging;
  Finished tile;
  Wide fetched[2];

  static INLINE bool starts_chunk(int beat) { return beat % BEATS_A_CHUNK == 0 && beat < CHUNKS * BEATS_A_CHUNK; }

  INLINE void play(int beat) {
    const int chunk = beat / BEATS_A_CHUNK;
    if constexpr (GRADIENT) {
      if (beat > 0 && beat <= CHUNKS * BEATS_A_CHUNK) {
        each_vector(beat - 1, [&](int i, int row, int col, u32 staged) {
          const Wide dz = gradient(fetched[i], read_shared<Narrow>(staged));
          if (inside(row, col)) store_once(target.at<Out>(row, col), dz);
        });
      }
    }
    if (starts_chunk(beat)) {
      staging.fill(tile.words[chunk]);
      if (!GRADIENT && elect_one()) tma_store<EVICT_C>(c, tile.row_of(chunk), tile.col_of(chunk), staging.buffer());
    }
    if constexpr (ACTIVATE || GRADIENT) {
      if (chunk < CHUNKS) {
        each_vector(beat, [&](int i, int row, int col, u32 staged) {
          if constexpr (GRADIENT) {
            fetched[i] = load_once<Wide>(inside(row, col) ? z.at<Out>(row, col) : z.data);
          } else {
            const Narrow h = activate(read_shared<Wide>(staged));
            if (inside(row, col)) store_once(target.at<Out>(row, col / FOLD), h);
          }
        });
      }
    }
    if (FLOW && beat == BEATS - 1 && elect_one()) tma_store_complete(), flow.count(tile.row / BM * BM);
  }

 private:
  INLINE bool inside(int row, int col) const { return row < int(z.rows) && col < int(z.cols); }

  // Visits a beat's vectors, each with its row and column of Z and the address of its part of C.
  template <class Visit> INLINE void each_vector(int beat, Visit visit) const {
    const int chunk = beat / BEATS_A_CHUNK, lane = threadIdx.x % 32, across = lane % LANES_ACROSS;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int down = (beat % BEATS_A_CHUNK * 2 + i) * (32 / LANES_ACROSS) + lane / LANES_ACROSS;
      visit(i, tile.row_of(chunk) + down, tile.col_of(chunk) * SPREAD + across * Wide::SIZE,
            staging.buffer() + Staging::swizzled(down, across * 16 / SPREAD));
    }
  }
};
