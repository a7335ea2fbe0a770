// Rung 5 for fp64 on Hopper: mma.sync, fed by the producer and the ring of the wgmma rung.
//
// wgmma has no fp64, but TMA and the persistent schedule still pay. The consumers never meet at a barrier, so one
// warp's loads hide behind another's arithmetic, and the shared tail evens out the last wave.
#include "common/gemm.cuh"
#include "gemm/mma/instruction.cuh"
#include "gemm/tma/handover.cuh"

static_assert(DTYPE == FP64);
constexpr int WARPS_N = 4;
// A warp has DOWN x ACROSS fragments of 16 x 8, and each thread four sums of each.
constexpr int DOWN = BM / CONSUMERS / 16;
constexpr int ACROSS = BN / WARPS_N / 8;
using Accumulators = double[DOWN * ACROSS][4];

// Multiplies 16 terms: four per thread, of rows g and g + 8 of A alternately, and of column g of B.
// Two instructions of 8 terms draw less power than Hopper's one of 16.
INLINE void dmma(double (&c)[4], const double (&a)[8], const double (&b)[4]) {
  mma(c, {a[0], a[1], a[2], a[3]}, b[0], b[1]);
  mma(c, {a[4], a[5], a[6], a[7]}, b[2], b[3]);
}

// Where an operand's stage holds a term of a row of A or a column of B, under TMA's swizzle.
template <bool K_MAJOR>
INLINE u32 offset(u32 side, u32 term) {
  const u32 row = K_MAJOR ? side : side / BK * BK + term;
  const u32 col = K_MAJOR ? term : side % BK;
  return row * 128 + (col * 8 ^ row % 8 * 16);
}

// Reads a thread's part of an operand's fragments.
//
// The terms of a sum can come in any order that A and B share. This one avoids bank conflicts in every layout.
template <bool K_MAJOR>
struct Reader {
  u32 start;

  // `side` is the warp's first row of A or column of B in the tile.
  INLINE Reader(u32 side) {
    const u32 lane = threadIdx.x % 32;
    const u32 t = lane % 4;
    start = offset<K_MAJOR>(side + lane / 4, t % 2 + t / 2 * 8 + 2 * t);
  }

  // The thread's `word`th term, `along` rows or columns further on.
  INLINE void read(double& to, u32 operand, int along, int word) const {
    // Within the swizzle's 1024 bytes, the distance from the first passes through as one XOR with a constant.
    const u32 distance = offset<K_MAJOR>(along, 2 * word);
    load_shared(to, operand + (start ^ distance % 1024) + distance / 1024 * 1024);
  }
};

INLINE void multiply(Accumulators& sums, Ring& ring, const Reader<A_K_MAJOR>& of_a, const Reader<B_K_MAJOR>& of_b) {
  double a[2][8], b[ACROSS][4];
  const auto read_a = [&](int i) {
#pragma unroll
    for (int word = 0; word < 8; ++word) of_a.read(a[i % 2][word], ring.a(), 16 * i + word % 2 * 8, word / 2);
  };
  ring.wait();
  read_a(0);
#pragma unroll
  for (int word = 0; word < 4 * ACROSS; ++word) of_b.read(b[word / 4][word % 4], ring.b(), word / 4 * 8, word % 4);
#pragma unroll
  for (int i = 0; i < DOWN; ++i) {
    if (i + 1 < DOWN) read_a(i + 1);
#pragma unroll
    for (int j = 0; j < ACROSS; ++j) dmma(sums[i * ACROSS + j], a[i % 2], b[j]);
  }
  // The loads must have completed before TMA may overwrite what they read.
  fence_for_tma();
  __syncwarp();
  ring.advance();
  ring.release_previous(CLUSTER);
}

// Stores a warp's sums, from a row and column of C.
INLINE void store(const Accumulators& sums, const Matrix& c, int row, int col) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < DOWN * ACROSS * 2; ++i) {
    const double* two = &sums[i / 2][i % 2 * 2];
    const int r = row + i / 2 / ACROSS * 16 + i % 2 * 8 + lane / 4;
    const int first = col + i / 2 % ACROSS * 8 + lane % 4 * 2;
    if (r < int(c.rows) && first + 1 < int(c.cols))
      *reinterpret_cast<double2*>(c.at<double>(r, first)) = {two[0], two[1]};
    else if (r < int(c.rows) && first < int(c.cols)) *c.at<double>(r, first) = two[0];
  }
}

// A consumer warp: multiplies and stores its part of each tile, from `task` to the block's last.
INLINE void consume(Ring& ring, const Matrix& c, void* workspace, u32* flags, int warp, const Tasks& tasks) {
  const int down = warp / WARPS_N * DOWN * 16;
  const int across = warp % WARPS_N * ACROSS * 8;
  const Reader<A_K_MAJOR> of_a(down);
  const Reader<B_K_MAJOR> of_b(across);
  for (u32 turn = 0; tasks.nth(turn).role != DONE; ++turn) {
    Accumulators sums = {};
#pragma unroll 1
    for (int left = tasks.nth(turn).depth; left > 0; --left) multiply(sums, ring, of_a, of_b);
    // Finding the task again is cheaper than the registers that would keep it.
    const Task task = tasks.nth(turn);
    share_sums(sums, tasks, task, workspace, flags);
    if (task.role != HELPER) store(sums, c, tasks.row_of(task) + down, tasks.col_of(task) + across);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    CLUSTER_DIMS gemm_dmma(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b, const Matrix c,
                           const Schedule schedule, const Matrix partials, u32* flags) {
  extern __shared__ __align__(1024) u8 shared[];
  Ring ring{shared_address(shared), shared_address(shared) + STAGES * STAGE_BYTES, STAGES};
  // The shuffle tells the compiler that the value is the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const Signals none = {};
  const Tasks tasks{schedule, none, CLUSTER > 1 ? int(rank_in_cluster()) : 0};
  const Task first = start_block(ring, a, b, tasks, warp);

  if (warp >= CONSUMER_WARPS) {
    take_producer_registers();
    if (warp == CONSUMER_WARPS && elect_one()) produce(ring, a, b, tasks, first);
  } else {
    take_consumer_registers();
    consume(ring, c, partials.data, flags, warp, tasks);
  }
}
