// The top rung for GEMMs that fill the GPU only once or twice: wgmma, or mma.sync in fp64, with one tile per block.
//
// Such a GEMM is bound by latency and by L2, and is fastest when it is cut into as many equal pieces as there are SMs.
// So the cut is as free as the hardware allows:
// - BN is any multiple of 8. With SWAPPED the kernel computes the transpose of C from the swapped operands, which
//   gives that freedom to M, and spares a short M the 64 rows of an instruction.
// - A cluster is any grid of up to 8 blocks along M and N, which take turns to multicast the operand that they share.
//   TMA is several times slower on rows that do not start on 32 bytes, and multicast divides its work.
// - K is split into any number of parts, which are added up in the same launch. See one_tile/split.cuh.
//
// Only the tile is compiled in (see tma/ring.cuh), so one cubin serves every cluster and depth of ring.
//
// RESIDENT   blocks that should fit an SM
#include "gemm/one_tile/split.cuh"

// Laid out as the host's `Grid`. Tiles are counted in clusters, and K in stages.
struct Grid {
  u32 tiles_m, tiles_n, group, depth;
  u32 cluster_m, cluster_n, splits;
  u32 stages;
  u32 a_rows;       // to load; past them the tile is outside C
  u32 prefetch;     // stages to bring into L2 while the previous kernel ends
  u32 through_l2;   // the splits are not in one cluster
  u32 admits_next;  // the next kernel may start early
};

// For splits through L2: room for every block's sums, and a count for every tile.
struct Workspace {
  u8* partials;
  u32* counts;
};

// A block's part of the GEMM.
struct Piece {
  u32 sharers;      // blocks of the cluster with the same part of K, which have consecutive ranks
  u32 split, m, n;  // the block's place among its neighbours
  u32 first_rank;   // of the sharers
  Tile tile;
  Side rows, cols;
  int first, depth;  // stages of K

  INLINE Piece(const Grid& grid, const Matrix& c) : sharers(grid.cluster_m * grid.cluster_n) {
    const u32 rank = blockIdx.x % (sharers * grid.splits);
    split = rank / sharers;
    m = rank % grid.cluster_m;
    n = rank % sharers / grid.cluster_m;
    first_rank = grid.through_l2 ? 0 : split * sharers;
    const Tile of_cluster = nth_tile(blockIdx.x / (sharers * grid.splits), grid.tiles_m, grid.tiles_n, grid.group);
    tile = {int(of_cluster.m * grid.cluster_m + m), int(of_cluster.n * grid.cluster_n + n)};
    rows = {tile.m * BM, int(SWAPPED ? c.cols : c.rows)};
    cols = {tile.n * BN, int(SWAPPED ? c.rows : c.cols)};
    first = grid.depth * split / grid.splits;
    depth = grid.depth * (split + 1) / grid.splits - first;
  }
};

// An operand as one block's producer sees it.
template <bool K_MAJOR, int SIDE>
struct Operand {
  const TensorMap& map;
  Side side;
  u32 sharers;
  u16 blocks;  // the sharers' ranks, as a mask
  u32 turn;    // stages until this block is the one to load

  INLINE void load(u32 to, int k, u32 barrier) {
    if (turn == 0) {
      each_box<K_MAJOR, SIDE>(side, k, 0, [&](u32 offset, int row, int col) {
        if (sharers > 1) tma_multicast(to + offset, map, row, col, barrier, blocks);
        else tma_load(to + offset, map, row, col, barrier);
      });
    }
    turn = (turn == 0 ? sharers : turn) - 1;
  }
};

// Brings the first stages of an operand into L2. The `users` blocks that need them take turns, and this is the
// `user`th.
template <bool K_MAJOR, int SIDE>
INLINE void prefetch(const TensorMap& map, Side side, const Grid& grid, const Piece& piece, int user, int users) {
#pragma unroll 1
  for (int stage = user; stage < min(piece.depth, int(grid.prefetch)); stage += users) {
    each_box<K_MAJOR, SIDE>(side, (piece.first + stage) * BK, 0,
                            [&](u32, int row, int col) { tma_prefetch(map, row, col); });
  }
}

// The producer thread.
INLINE void produce(Ring& ring, const TensorMap& map_a, const TensorMap& map_b, const Grid& grid, const Piece& piece) {
  u16 same_rows = 0;
#pragma unroll 1
  for (u32 n = 0; n < grid.cluster_n; ++n) same_rows |= 1 << (piece.first_rank + piece.m + n * grid.cluster_m);
  const u16 same_cols = ((1 << grid.cluster_m) - 1) << (piece.first_rank + piece.n * grid.cluster_m);
  Operand<A_K_MAJOR, BM> a{map_a, piece.rows, grid.cluster_n, same_rows, piece.n};
  Operand<B_K_MAJOR, B_ROWS> b{map_b, piece.cols, grid.cluster_m, same_cols, piece.m};
  await_previous_kernel(grid.admits_next);
#pragma unroll 1
  for (int stage = 0; stage < piece.depth; ++stage, ring.advance()) {
    const u32 full = ring.full(ring.index);
    const int k = (piece.first + stage) * BK;
    if (stage >= ring.stages) ring.wait_until_empty();
    barrier_expect(full, (grid.a_rows + B_ROWS) * 128);
    a.load(ring.a(), k, full);
    b.load(ring.b(), k, full);
  }
}

// A consumer warp's way through K.
//
// A stage that will not be filled again is not handed back, so no arrival can find its block gone.
INLINE void main_loop(Accumulators& sums, Ring& ring, const Piece& piece, int warp) {
#if IN_FLIGHT
#pragma unroll 1
  for (int stage = 0; stage < piece.depth; ++stage, ring.advance()) {
    ring.wait();
    start_stage(sums, ring, warp / 4 * FRAGMENTS * 64, stage == 0);
    wgmma_wait<1>();
    if (stage > 0 && stage + ring.stages <= piece.depth) ring.release_previous(piece.sharers, piece.first_rank);
  }
  wgmma_wait<0>();
#pragma unroll
  for (auto& fragment : sums) settle(fragment);
#else
#pragma unroll
  for (int i = 0; i < FRAGMENTS * SUMS; ++i) sums[i / SUMS][i % SUMS] = 0;
#pragma unroll 1
  for (int stage = 0; stage < piece.depth; ++stage) {
    ring.wait();
    multiply_stage(sums, ring, warp);
    ring.advance();
    if (stage + ring.stages < piece.depth) ring.release_previous(piece.sharers, piece.first_rank);
  }
#endif
}

// A consumer warp.
INLINE void consume(Ring& ring, const Matrix& c, const Workspace& workspace, const Grid& grid, const Piece& piece,
                    int warp) {
  Accumulators sums;
  await_previous_kernel(grid.admits_next);
  main_loop(sums, ring, piece, warp);

  // Once all consumers are done with the ring, the tile takes its place.
  sync_first<CONSUMER_THREADS>();
  const OutputTile tile(c, piece.rows.first, piece.cols.first, ring.base, corner_of(warp));
  const u32 place = piece.m + piece.n * grid.cluster_m;
  if (grid.splits > 1) tile.stage_sums(sums);
  if (grid.splits > 1 && !grid.through_l2) {
    add_up_and_store(tile, ThroughCluster{ring.base, place, piece.sharers}, piece.split, grid.splits);
    return;
  }
  // A block stays until its multicasts have arrived everywhere.
  if (piece.sharers > 1) cluster_arrive();
  if (grid.splits > 1) {
    const u32 index = blockIdx.x / (piece.sharers * grid.splits) * piece.sharers + place;
    const ThroughL2 route{ring.base,
                          max(tile.rows, 0) * OutputTile::SUMS_PITCH,
                          workspace.partials + index * grid.splits * ThroughL2::TILE_BYTES,
                          workspace.counts + index,
                          piece.split,
                          grid.splits};
    add_up_and_store(tile, route, piece.split, grid.splits);
  } else {
    tile.store(sums);
  }
  if (piece.sharers > 1) cluster_wait();
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    gemm_one_tile(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const Matrix c,
                  const Grid grid, u8* partials, u32* counts) {
  // The barriers have the first 1024 bytes, which keeps the stages aligned for their swizzle.
  extern __shared__ __align__(1024) u8 shared[];
  Ring ring{shared_address(shared) + 1024, shared_address(shared), grid.stages};
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp == CONSUMER_WARPS && elect_one()) {
    prefetch_map(a);
    prefetch_map(b);
    ring.init(grid.cluster_m * grid.cluster_n);
  }
  const Piece piece(grid, c);
  if (warp == 0 && elect_one())
    prefetch<A_K_MAJOR, BM>(a, piece.rows, grid, piece, piece.tile.n, grid.tiles_n * grid.cluster_n);
  if (warp == 1 && elect_one())
    prefetch<B_K_MAJOR, B_ROWS>(b, piece.cols, grid, piece, piece.tile.m, grid.tiles_m * grid.cluster_m);
  __syncthreads();
  if (piece.sharers > 1) cluster_sync();

  if (warp >= CONSUMER_WARPS) {
    take_producer_registers();
    if (warp == CONSUMER_WARPS && elect_one()) produce(ring, a, b, grid, piece);
  } else {
    take_consumer_registers();
    consume(ring, c, {partials, counts}, grid, piece, warp);
  }
}
