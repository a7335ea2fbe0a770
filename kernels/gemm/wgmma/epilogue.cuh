// The epilogue of a warp's finished tile, cut into steps. With LATE_STORE the next tile's stages run
// between the steps, so no step may take longer than a stage.
//
// ACTIVATE         C is Z: each staged chunk is also read back, activated and stored as H.
// GRADIENT         C is dH, and is not stored: it meets Z, fetched a step ahead, and leaves as dZ.
// EPILOGUE_STEPS   the number of steps, as the host has counted them
#pragma once
#include "common/activation.cuh"
#include "common/signals.cuh"
#include "gemm/wgmma/store.cuh"

constexpr bool FUSED = ACTIVATE || GRADIENT;
// A lane takes two vectors of Z per pass, and a warp whole rows of a chunk. A consumer that promotes has no stage in
// flight to hide a step behind, so it takes a chunk in one pass.
constexpr int SPREAD = GRADIENT ? FOLD : 1;
constexpr int LANES_ACROSS = 8 * SPREAD;
constexpr int VECTORS = PROMOTES ? 4 * SPREAD : 2;
constexpr int PASSES = FUSED ? 4 * SPREAD / VECTORS : 0;
static_assert(EPILOGUE_STEPS == CHUNKS * (1 + PASSES) + 2 * SIGNALLED);
static_assert(!FUSED || (CHUNK_BYTES == 128 && sizeof(Out) == 2));

struct TileEpilogue {
  const TensorMap& c;
  const Matrix &z, &target;
  const Signals& signals;
  Staging staging;
  Finished tile;
  Maximum largest;  // of all that the warp has stored in `target`

  // Calls `between(first)` before each step, and `take(chunk)` before that chunk is read from `tile`.
  // Without a tile that is `present`, the steps are empty.
  template <class Between, class Take>
  INLINE void run(bool present, Between between, Take take) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      between(chunk == 0);
      if (present) {
        take(chunk);
        staging.fill(tile.words[chunk]);
        if (!GRADIENT && elect_one()) tma_store<EVICT_C>(c, tile.row_of(chunk), tile.col_of(chunk), staging.buffer());
      }
#pragma unroll 1
      for (int pass = 0; pass < PASSES; ++pass) {
        Wide fetched[VECTORS];
        if constexpr (GRADIENT) {
          each_vector(chunk, pass, [&](int i, int row, int col, u32) {
            fetched[i] = load_once<Wide>(present && inside(row, col) ? z.at<Out>(row, col) : z.data);
          });
        }
        between(false);
        if (present)
          each_vector(chunk, pass, [&](int i, int row, int col, u32 staged) { finish(fetched[i], row, col, staged); });
      }
    }
    if constexpr (SIGNALLED) {
      // By then the stores have completed, so the wait costs nothing.
      between(false);
      between(false);
      if (present && elect_one()) {
        tma_store_complete();
        signals.count(tile.row / BM * BM);
      }
    }
  }

 private:
  INLINE bool inside(int row, int col) const { return row < int(z.rows) && col < int(z.cols); }

  // Visits a pass's vectors, each with its row and column of Z and the address of its part of C.
  template <class Visit>
  INLINE void each_vector(int chunk, int pass, Visit visit) const {
    const int lane = PROMOTES ? opaque(threadIdx.x % 32) : threadIdx.x % 32;
    const int across = lane % LANES_ACROSS;
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const int down = (VECTORS * pass + i) * (32 / LANES_ACROSS) + lane / LANES_ACROSS;
      visit(i, tile.row_of(chunk) + down, tile.col_of(chunk) * SPREAD + across * Wide::SIZE,
            staging.buffer() + Staging::swizzled(down, across * 16 / SPREAD));
    }
  }

  INLINE void finish(const Wide& fetched, int row, int col, u32 staged) {
    if constexpr (GRADIENT) {
      const Wide dz = gradient(fetched, read_shared<Narrow>(staged));
      if (inside(row, col)) store_result(target, row, col, dz, largest);
    } else if constexpr (ACTIVATE) {
      const Narrow h = activate(read_shared<Wide>(staged));
      if (inside(row, col)) store_result(target, row, col / FOLD, h, largest);
    }
  }
};
