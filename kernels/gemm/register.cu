// Rung 3: each thread keeps a whole block of C in registers. This is the top rung for fp32.
//
// For one term of K a thread loads TM elements of A and TN of B, 16 bytes at a time, and does
// TM x TN multiply-adds, so arithmetic at last outweighs loads. A warp's threads form a grid
// over one compact tile, so most of their loads are broadcasts. Both hops are double-buffered: the
// next step travels to shared memory, and the next term to registers, during the arithmetic.
//
// A small tile would leave each thread too few sums to be fast. There the warps slice K instead: each
// takes some terms of every step, and their sums meet in shared memory at the end.
//
// WARPS_M, WARPS_N, WARPS_K   the grid of warps
// LANES_M                     the rows of a warp's grid of threads
// RESIDENT                    blocks that should fit an SM
#include "common/fetch.cuh"

using Lanes = Vector<Sum>;
constexpr int WIDTH = Lanes::SIZE;
constexpr int LANES_N = 32 / LANES_M;
constexpr int TM = BM / WARPS_M / LANES_M;
constexpr int TN = BN / WARPS_N / LANES_N;
// A warp's terms in a step, and the threads with the same ones.
constexpr int TERMS = BK / WARPS_K;
constexpr int SLICE_THREADS = THREADS / WARPS_K;
static_assert(TM % WIDTH == 0 && TN % WIDTH == 0 && TERMS % WIDTH == 0 && TM * TN / WIDTH % WARPS_K == 0);

extern __shared__ __align__(16) u8 shared[];

template <class T>
INLINE T& in_shared(u32 address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// One step of an operand in shared memory, term by term, as one thread sees it.
template <bool K_MAJOR, int SIDE>
struct Panel {
  using Fetched = Fetcher<K_MAJOR, SIDE>;
  // Padding after every `WIDTH` terms, which spreads the transposing stores over the banks.
  static constexpr u32 SKEW = K_MAJOR ? (Fetched::ACROSS < 8 ? 128 / Fetched::ACROSS : 16) : 0;
  static constexpr u32 BYTES = BK * SIDE * sizeof(Sum) + BK / WIDTH * SKEW;
  u32 writing, reading;

  static INLINE u32 offset(u32 term, u32 side) { return (term * SIDE + side) * sizeof(Sum) + term / WIDTH * SKEW; }

  INLINE Panel(u32 start, int slice, int side) {
    // The compiler would otherwise compute them again in every step.
    writing = opaque(start + (K_MAJOR ? offset(Fetched::col(0), Fetched::row(0)) : 16 * threadIdx.x));
    reading = opaque(start + offset(slice * TERMS, side));
  }

  INLINE void stash(u32 stage, const Fetched& from) const {
#pragma unroll
    for (int i = 0; i < from.COUNT && from.has(i); ++i) {
      if constexpr (K_MAJOR) {
#pragma unroll
        for (int j = 0; j < WIDTH; ++j)
          in_shared<Sum>(stage + writing + offset(j, i * THREADS / from.ACROSS)) = from.held[i].at[j];
      } else {
        in_shared<Lanes>(stage + writing + i * 16 * THREADS) = from.held[i];
      }
    }
  }

  // The thread's elements of one term. Its vectors lie `LANES` vectors apart, between its neighbours'.
  template <int LANES, int COUNT>
  INLINE void read(Lanes (&to)[COUNT], u32 stage, int term) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) to[i] = in_shared<Lanes>(stage + reading + offset(term, i * LANES * WIDTH));
  }
};

// A thread's slice of K, and its first row and column in the tile.
struct Place {
  int slice, down, across;

  INLINE Place() {
    const int warp = threadIdx.x % SLICE_THREADS / 32;
    const int lane = threadIdx.x % 32;
    slice = WARPS_K > 1 ? threadIdx.x / SLICE_THREADS : 0;
    // Pairs of lanes read the same address of A or of B, which halves the passes of a 16-byte load.
    down = warp / WARPS_N * (BM / WARPS_M) + lane / 2 % LANES_M * WIDTH;
    across = warp % WARPS_N * (BN / WARPS_N) + (lane / (2 * LANES_M) * 2 + lane % 2) * WIDTH;
  }
};

INLINE void multiply(Sum (&sums)[TM][TN], const Operands& p, const Block& block, const Place& place) {
  const Panel<A_K_MAJOR, BM> panel_a(shared_address(shared), place.slice, place.down);
  const Panel<B_K_MAJOR, BN> panel_b(shared_address(shared) + panel_a.BYTES, place.slice, place.across);
  constexpr u32 STAGE_BYTES = panel_a.BYTES + panel_b.BYTES;
  u32 stage = 0;
  Fetcher<A_K_MAJOR, BM> next_a(p.a, block.row, block);
  Fetcher<B_K_MAJOR, BN> next_b(p.b, block.col, block);
  Lanes a[2][TM / WIDTH], b[2][TN / WIDTH];
  // Fetching as soon as the registers are free gives the loads a whole step to arrive.
  const auto turn_over = [&](bool more) {
    stage ^= STAGE_BYTES;
    panel_a.stash(stage, next_a);
    panel_b.stash(stage, next_b);
    __syncthreads();
    if (more) {
      next_a.fetch();
      next_b.fetch();
    }
  };
  const auto read_term = [&](int term) {
    panel_a.read<LANES_M>(a[term % 2], stage, term);
    panel_b.read<LANES_N>(b[term % 2], stage, term);
  };
  turn_over(block.steps > 1);
  read_term(0);

#pragma unroll 1
  for (int left = block.steps; left > 0; --left) {
#pragma unroll
    for (int term = 0; term < TERMS; ++term) {
      if (term == TERMS - 1) turn_over(left > 2);
      read_term((term + 1) % TERMS);
#pragma unroll
      for (int j = 0; j < TN; ++j) {
#pragma unroll
        for (int step = 0; step < TM; ++step) {
          // Back and forth, so that every multiply-add reuses an operand of the one before.
          const int i = j % 2 ? TM - 1 - step : step;
          sums[i][j] += a[term % 2][i / WIDTH].at[i % WIDTH] * b[term % 2][j / WIDTH].at[j % WIDTH];
        }
      }
    }
  }
}

// A thread's sums, row by row, are so many vectors. It finishes those of its slice's share.
constexpr int VECTORS = TM * TN / WIDTH;
constexpr int SHARE = VECTORS / WARPS_K;

INLINE void add_slices(Sum (&totals)[SHARE][WIDTH], const Sum (&sums)[TM][TN], int slice) {
  const auto staged = reinterpret_cast<Lanes(*)[VECTORS][SLICE_THREADS]>(shared);
  const int thread = threadIdx.x % SLICE_THREADS;
  if constexpr (WARPS_K > 1) __syncthreads();
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    // Adding zero makes copies. Storing the sums themselves as a vector would tie them to
    // neighbouring registers, and so to the same register banks as their operands.
    Lanes run;
#pragma unroll
    for (int e = 0; e < WIDTH; ++e) run.at[e] = sums[v * WIDTH / TN][v * WIDTH % TN + e] + 0;
    if constexpr (WARPS_K > 1) staged[slice][v][thread] = run;
    else memcpy(totals[v], &run, sizeof(run));
  }
  if constexpr (WARPS_K > 1) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < VECTORS; ++i) {
      const Lanes part = staged[i / SHARE][slice * SHARE + i % SHARE][thread];
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) totals[i % SHARE][e] = i < SHARE ? part.at[e] : totals[i % SHARE][e] + part.at[e];
    }
  }
}

INLINE void compute(const Operands& p, const Block& block) {
  const Place place;
  Sum sums[TM][TN] = {};
  multiply(sums, p, block, place);
  Sum totals[SHARE][WIDTH];
  add_slices(totals, sums, place.slice);
  if (!block.complete(p, totals)) return;
#pragma unroll
  for (int v = 0; v < SHARE; ++v) {
    const u32 first = (place.slice * SHARE + v) * WIDTH;
    const u32 i = first / TN;
    block.store<WIDTH>(p, place.down + i / WIDTH * LANES_M * WIDTH + i % WIDTH, place.across + first % TN * LANES_N,
                       totals[v]);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_register(const Operands p) {
  Block block(p);
  await_previous_kernel();
  do compute(p, block);
  while (block.advance(p));
}
