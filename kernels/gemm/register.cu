// Rung 3: each thread keeps a whole block of C in registers. This is the top rung for fp32.
//
// For one term of K a thread loads TM elements of A and TN of B, 16 bytes at a time, and does
// TM x TN multiply-adds, so arithmetic at last outweighs loads. A warp's threads form an 8 x 4 grid
// over one compact tile, so most of their loads are broadcasts. Both hops are double-buffered: the
// next step travels to shared memory, and the next term to registers, during the arithmetic.
//
// WARPS_M, WARPS_N   the grid of warps
// RESIDENT           blocks that should fit an SM
#include "common/fetch.cuh"

using Lanes = Vector<Sum>;
constexpr int WIDTH = Lanes::SIZE;
constexpr int LANES_M = 8;
constexpr int LANES_N = 4;
constexpr int TM = BM / WARPS_M / LANES_M;
constexpr int TN = BN / WARPS_N / LANES_N;

// One step of an operand, term by term. The padding spreads the transposing stores over the banks.
template <int SIDE>
using Panel = Sum[BK][SIDE + WIDTH];

struct Stage {
  Panel<BM> a;
  Panel<BN> b;
};

template <bool K_MAJOR, int SIDE>
INLINE void stash(Panel<SIDE>& panel, const Fetcher<K_MAJOR, SIDE>& from) {
#pragma unroll
  for (int i = 0; i < from.COUNT; ++i) {
    if constexpr (K_MAJOR) {
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) panel[from.col() + j][from.row(i)] = from.held[i].at[j];
    } else {
      *reinterpret_cast<Lanes*>(&panel[from.row(i)][from.col()]) = from.held[i];
    }
  }
}

// A thread's elements of one term. Its vectors lie `LANES` vectors apart, between its neighbours'.
template <int LANES, int COUNT>
INLINE void read(Lanes (&to)[COUNT], const Sum* first) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) to[i] = reinterpret_cast<const Lanes*>(first)[i * LANES];
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_register(const Operands p) {
  extern __shared__ __align__(16) u8 shared[];
  Stage* stage = reinterpret_cast<Stage*>(shared);
  Stage* other = stage + 1;
  const Block block(p);
  // Pairs of lanes read the same address of A or of B, which halves the passes of a 16-byte load.
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int down = warp / WARPS_N * (BM / WARPS_M) + lane / 2 % LANES_M * WIDTH;
  const int across = warp % WARPS_N * (BN / WARPS_N) + (lane / 16 * 2 + lane % 2) * WIDTH;
  await_previous_kernel();

  Fetcher<A_K_MAJOR, BM> next_a(p.a, block.row, block);
  Fetcher<B_K_MAJOR, BN> next_b(p.b, block.col, block);
  Lanes a[2][TM / WIDTH], b[2][TN / WIDTH];
  // Fetching as soon as the registers are free gives the loads a whole step to arrive.
  const auto turn_over = [&](bool more) {
    stash(other->a, next_a);
    stash(other->b, next_b);
    __syncthreads();
    if (more) {
      next_a.fetch();
      next_b.fetch();
    }
    Stage* const filled = other;
    other = stage;
    stage = filled;
  };
  const auto read_term = [&](int term) {
    read<LANES_M>(a[term % 2], &stage->a[term][down]);
    read<LANES_N>(b[term % 2], &stage->b[term][across]);
  };
  turn_over(block.steps > 1);
  read_term(0);

  Sum sums[TM][TN] = {};
#pragma unroll 1
  for (int left = block.steps; left > 0; --left) {
#pragma unroll
    for (int term = 0; term < BK; ++term) {
      if (term == BK - 1) turn_over(left > 2);
      read_term((term + 1) % BK);
#pragma unroll
      for (int i = 0; i < TM; ++i) {
#pragma unroll
        for (int step = 0; step < TN; ++step) {
          // Back and forth, so that every multiply-add reuses an operand of the one before.
          const int j = i % 2 ? TN - 1 - step : step;
          sums[i][j] += a[term % 2][i / WIDTH].at[i % WIDTH] * b[term % 2][j / WIDTH].at[j % WIDTH];
        }
      }
    }
  }

#pragma unroll
  for (int i = 0; i < TM; ++i) {
#pragma unroll
    for (int j = 0; j < TN; j += WIDTH) {
      // Adding zero makes copies. Storing the sums themselves as a vector would tie them to
      // neighbouring registers, and so to the same register banks as their operands.
      Sum run[WIDTH];
#pragma unroll
      for (int e = 0; e < WIDTH; ++e) run[e] = sums[i][j + e] + 0;
      block.store<WIDTH>(p, down + i / WIDTH * LANES_M * WIDTH + i % WIDTH, across + j * LANES_N, run);
    }
  }
}
