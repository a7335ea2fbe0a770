// Hopper's backward pass. As in FlashAttention-3, a block keeps 128 keys and walks through the tiles of queries, and
// TMA adds each step's share of dQ to sums in global memory. Two things differ.
//
// dQ has a warpgroup of its own. So the two that compute dK and dV need not wait for each other's dS, and can run half
// a step apart (ping-pong).
//
// A block takes all query heads of a group, unless that leaves too few blocks. So dK and dV are complete in its
// registers, and need no sums in global memory.
//
// scratch.cu has the kernels that run before and after this one.
#include "attention/wgmma/backward/keys.cuh"
#include "attention/wgmma/backward/queries.cuh"

extern "C" __global__ void __launch_bounds__(32 * (KEY_WARPS + QUERY_WARPS), 1)
    attention_backward(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                       const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap d_o,
                       const __grid_constant__ TensorMap dk, const __grid_constant__ TensorMap dv,
                       const __grid_constant__ Scratch scratch, const Assignment* assignments, int heads_per_block) {
  const int warp = warp_index();
  const Assignment assignment = assignments[blockIdx.x];
  if (warp == KEY_WARPS && elect_one()) {
    prefetch_map(k);
    prefetch_map(q);
    prefetch_map(v);
    prefetch_map(d_o);
    init_barriers();
  }
  const Task task(assignment, heads_per_block, scratch);
  __syncthreads();
  await_previous_kernel();

  if (warp >= KEY_WARPS) {
    lower_registers<88>();
    if (warp == KEY_WARPS && elect_one()) {
      barrier_expect(keys_full(), 2 * Tile<KEYS>::BYTES);
      k_tile().load(k, task.keys, keys_full());
      v_tile().load(v, task.keys, keys_full());
    }
    Loader loader{q, d_o, scratch, task, warp == KEY_WARPS};
    run_query_warp(loader, scratch, task, warp - KEY_WARPS);
  } else {
    raise_registers<208>();
    KeyWarp key_warp(warp);
    key_warp.run(task);
    key_warp.store(task, scratch, dk, dv);
  }
}
