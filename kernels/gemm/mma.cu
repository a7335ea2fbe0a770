// Rung 5: tensor cores through mma.sync. This is Ampere's top rung.
//
// Unlike wmma, the fragments' layout is known. So shared memory can be swizzled instead of padded,
// ldmatrix fetches four fragments per instruction, and results are stored straight from registers.
// cp.async fills a ring of stages without passing through registers, which leaves those for a
// larger tile per warp and for loading the next fragments during the current multiplication.
//
// WARPS_M, WARPS_N   the grid of warps
// STAGES             the depth of the ring
// RESIDENT           blocks that should fit an SM
#include "gemm/mma/panel.cuh"
#include "gemm/mma/store.cuh"

using PanelA = Panel<true, A_K_MAJOR, BM>;
using PanelB = Panel<false, B_K_MAJOR, BN>;
constexpr int DOWN = BM / WARPS_M / 16;
constexpr int ACROSS = BN / WARPS_N / 16;
constexpr int SLICES = BK / SLICE;
constexpr u32 STAGE_BYTES = PanelA::BYTES + PanelB::BYTES;

struct Fragments {
  Word a[DOWN][4], b[ACROSS][4];
};

// A warp's way through K.
struct MainLoop {
  // A step's copies are spread over the slices before its barrier, so that they hide behind the multiplications.
  static constexpr int PARTS = SLICES - 1;
  const Operands& p;
  PanelA a;
  PanelB b;
  u32 ring;
  u32 filling = ring;
  u32 reading = ring;
  Fragments fragments[2];
  Sum sums[DOWN * 2 * ACROSS][4] = {};

  INLINE u32 after(u32 stage) const { return stage == ring + (STAGES - 1) * STAGE_BYTES ? ring : stage + STAGE_BYTES; }

  template <bool INSIDE>
  INLINE void copy(int part) {
    a.copy<INSIDE, PARTS>(filling, p.a, part);
    b.copy<INSIDE, PARTS>(filling + PanelA::BYTES, p.b, part);
  }

  INLINE void commit() {
    commit_copies();
    filling = after(filling);
  }

  // Copies a step with bounds tests, if there is one `more`. Even an empty group is committed, so the waits can count.
  INLINE void copy_at_edge(bool more) {
#pragma unroll
    for (int part = 0; more && part < PARTS; ++part) copy<false>(part);
    commit();
  }

  INLINE void load(int slice) {
#pragma unroll
    for (int i = 0; i < DOWN; ++i) a.load(fragments[slice % 2].a[i], reading, i, slice);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) b.load(fragments[slice % 2].b[j], reading + PanelA::BYTES, j, slice);
  }

  // Fills the ring, for a block of so many steps.
  INLINE void start(int steps) {
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) copy_at_edge(step < steps);
    await_copies<STAGES - 2>();
    __syncthreads();
    load(0);
  }

  // Multiplies one stage, and refills the one before it if there is `more` to copy.
  template <bool INSIDE>
  INLINE void step(bool more) {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      if (slice == SLICES - 1) {
        // The last slice is already in registers, so its arithmetic covers the change of stage.
        await_copies<STAGES - 2>();
        __syncthreads();
        reading = after(reading);
      }
      load((slice + 1) % SLICES);
      if (INSIDE && slice < PARTS) copy<true>(slice);
      if (INSIDE && slice == PARTS - 1) commit();
      const Fragments& now = fragments[slice % 2];
#pragma unroll
      for (int i = 0; i < DOWN; ++i) {
#pragma unroll
        for (int turn = 0; turn < 2 * ACROSS; ++turn) {
          // Back and forth, so that every instruction reuses an operand of the one before.
          const int j = i % 2 ? 2 * ACROSS - 1 - turn : turn;
          mma(sums[i * 2 * ACROSS + j], now.a[i], now.b[j / 2][j % 2 * 2], now.b[j / 2][j % 2 * 2 + 1]);
        }
      }
      if (!INSIDE && slice == 0) copy_at_edge(more);
    }
  }
};

INLINE void compute(const Operands& p, const Block& block) {
  extern __shared__ __align__(128) u8 shared[];
  const int warp = (STREAM_K ? opaque(threadIdx.x) : threadIdx.x) / 32;
  const int down = warp / WARPS_N * DOWN * 16;
  const int across = warp % WARPS_N * ACROSS * 16;
  MainLoop loop{
      p, {p.a, block.row, block.k, u32(down)}, {p.b, block.col, block.k, u32(across)}, shared_address(shared)};
  loop.start(block.steps);
  // Only the steps that touch an edge of A or B pay for bounds tests.
  const bool inner_tile = block.row + BM <= p.c.rows && block.col + BN <= p.c.cols;
  // fp64 with stream-K has no registers for two loops.
  const bool spares_tests = inner_tile && !(STREAM_K && DTYPE == FP64);
  const int inside = spares_tests ? min(block.steps, (p.depth() - block.k) / BK) : 0;
  int copying = STAGES - 1;
#pragma unroll 1
  for (; copying < inside; ++copying) loop.step<true>(true);
#pragma unroll 1
  for (; copying < block.steps + STAGES - 1; ++copying) loop.step<false>(copying < block.steps);

  if (block.complete(p, loop.sums)) store_sums<DOWN, 2 * ACROSS>(loop.sums, p, block, inner_tile, shared, down, across);
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_mma(const Operands p, const Signals signals) {
  Block block(p, signals);
  await_previous_kernel();
  if constexpr (SIGNALLED) {
    if (threadIdx.x == 0) signals.await(block.row);
    __syncthreads();
  }
  do compute(p, block);
  while (block.advance(p));
  if constexpr (SIGNALLED) {
    __syncthreads();
    if (threadIdx.x == 0) signals.count(block.row);
  }
}
