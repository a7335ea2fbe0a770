// The shared tail of tma/schedule.cuh: helpers hand their sums to the tile's owner.
#pragma once
#include "common/handover.cuh"
#include "gemm/tma/persistent.cuh"

// Ends a task: a helper gives its sums, and an owner adds its helpers' to its own.
template <int ROWS, int COLS>
INLINE void share_sums(Sum (&sums)[ROWS][COLS], const Tasks& tasks, const Task& task, void* workspace, u32* flags) {
  const auto handover = [&](int slot) {
    return Handover<ROWS, COLS>(workspace, flags, (slot * CLUSTER + tasks.block) * CONSUMER_WARPS + threadIdx.x / 32);
  };
  if (SHARED_TAIL && task.role == HELPER) handover(task.slot).give(sums);
  if (SHARED_TAIL && task.role == OWNER) {
#pragma unroll 1
    for (int part = 0; part < tasks.schedule.tail_parts; ++part) {
      const auto helper = handover(task.slot + part * tasks.schedule.tail_tiles);
      helper.await();
      helper.add_to(sums);
    }
  }
}
