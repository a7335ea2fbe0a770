// Stream-K's handover: a warp gives its sums to the same warp of the block that finishes the tile, through L2.
#pragma once
#include "common/gemm.cuh"

// One warp's place in the workspace, for `ROWS` x `COLS` sums per thread.
template <int ROWS, int COLS>
struct Handover {
  using Lanes = Vector<Sum>;
  Lanes* data;
  u32* flag;  // zero between launches

  // `warp` counts the warps of all the blocks that give.
  INLINE Handover(void* workspace, u32* flags, int warp) {
    data = static_cast<Lanes*>(workspace) + warp * (ROWS * COLS / Lanes::SIZE * 32) + threadIdx.x % 32;
    flag = flags + warp;
  }

  INLINE void give(const Sum (&sums)[ROWS][COLS]) const {
#pragma unroll
    for (int i = 0; i < ROWS * COLS; i += Lanes::SIZE)
      store_past_l1(data + i / Lanes::SIZE * 32, &sums[i / COLS][i % COLS]);
    __syncwarp();
    if (threadIdx.x % 32 == 0) store_release(flag, 1);
  }

  // The whole warp waits for the sums. Its lanes may each wait for another giver's.
  INLINE void await() const {
    await_count(flag, 1);
    __syncwarp();
    *flag = 0;
  }

  INLINE void add_to(Sum (&sums)[ROWS][COLS]) const {
#pragma unroll
    for (int i = 0; i < ROWS * COLS; i += Lanes::SIZE)
      add_past_l1(&sums[i / COLS][i % COLS], data + i / Lanes::SIZE * 32);
  }

 private:
  static INLINE void store_past_l1(void* to, const float* x) {
    __stcg(static_cast<float4*>(to), {x[0], x[1], x[2], x[3]});
  }
  static INLINE void store_past_l1(void* to, const double* x) { __stcg(static_cast<double2*>(to), {x[0], x[1]}); }

  static INLINE void add_past_l1(float* x, const void* from) {
    const float4 part = __ldcg(static_cast<const float4*>(from));
    x[0] += part.x;
    x[1] += part.y;
    x[2] += part.z;
    x[3] += part.w;
  }

  static INLINE void add_past_l1(double* x, const void* from) {
    const double2 part = __ldcg(static_cast<const double2*>(from));
    x[0] += part.x;
    x[1] += part.y;
  }
};
