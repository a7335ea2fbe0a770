// Rung 5 for fp64 on Hopper: mma.sync, fed by the producer and the ring of the wgmma rung.
//
// wgmma has no fp64, but TMA and the persistent schedule still pay. The consumers never meet at a barrier, so one
// warp's loads hide behind another's arithmetic, and the shared tail evens out the last wave.
#include "gemm/dmma/instruction.cuh"
#include "gemm/tma/shared_tail.cuh"

// Stores a warp's sums, from a row and column of C.
INLINE void store(const Accumulators& sums, const Matrix& c, int row, int col) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < FRAGMENTS * SUMS; i += 2) {
    const double* two = &sums[i / SUMS][i % SUMS];
    const int r = row + i / SUMS * 64 + i % 4 * 4 + lane / 4;
    const int first = col + i % SUMS / 4 * COLUMN_STEP + lane % 4 * 2;
    if (r < int(c.rows) && first + 1 < int(c.cols))
      *reinterpret_cast<double2*>(c.at<double>(r, first)) = {two[0], two[1]};
    else if (r < int(c.rows) && first < int(c.cols)) *c.at<double>(r, first) = two[0];
  }
}

// A consumer warp: multiplies and stores its part of each tile, from `task` to the block's last.
INLINE void consume(Ring& ring, const Matrix& c, void* workspace, u32* flags, int warp, const Tasks& tasks) {
  for (u32 turn = 0; tasks.nth(turn).role != DONE; ++turn) {
    Accumulators sums = {};
#pragma unroll 1
    for (int left = tasks.nth(turn).depth; left > 0; --left) {
      ring.wait();
      multiply_stage(sums, ring, warp);
      ring.advance();
      ring.release_previous(CLUSTER);
    }
    // Finding the task again is cheaper than the registers that would keep it.
    const Task task = tasks.nth(turn);
    share_sums(sums, tasks, task, workspace, flags);
    const Tile corner = corner_of(warp);
    if (task.role != HELPER) store(sums, c, tasks.row_of(task) + corner.m, tasks.col_of(task) + corner.n);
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
