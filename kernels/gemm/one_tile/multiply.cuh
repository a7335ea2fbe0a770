// How a consumer multiplies one stage, in each type.
//
// Where wgmma can do it alone, the stage stays in flight during the next. Otherwise `multiply_stage` finishes it, and
// the block's other consumers keep the tensor cores busy while this one loads or adds.
#pragma once
#include "common/gemm.cuh"
#if DTYPE == FP64
#include "gemm/dmma/instruction.cuh"
#else
#include "gemm/wgmma/instruction.cuh"
#endif

#if PROMOTES
#define IN_FLIGHT 0

INLINE void multiply_stage(Accumulators& sums, const Ring& ring, int warp) {
#pragma unroll
  for (int fragment = 0; fragment < FRAGMENTS; ++fragment) {
    float part[SUMS];
    start_part(part, ring, (warp / 4 * FRAGMENTS + fragment) * 64);
    wgmma_wait<0>();
    settle(part);
#pragma unroll
    for (int i = 0; i < SUMS; ++i) sums[fragment][i] += part[i];
  }
}
#elif DTYPE == TF32 && !A_K_MAJOR
#define IN_FLIGHT 0

// sums += a b, with A's four words in registers: term t of rows g and g + 8, then term t + 4.
INLINE void wgmma(float (&sums)[SUMS], const u32 (&a)[4], u64 b) {
  u64 low = u64(a[1]) << 32 | a[0];
  u64 high = u64(a[3]) << 32 | a[2];
  asm volatile("{ .reg .b32 a<4>; mov.b64 {a0, a1}, %0; mov.b64 {a2, a3}, %1;" WGMMA "{a0, a1, a2, a3}, %2, 1, 1, 1; }"
               : "+l"(low), "+l"(high), "+l"(b), JOIN(OPERANDS_, BN));
}

// A passes through registers, which spares it a transposing launch.
INLINE void multiply_stage(Accumulators& sums, const Ring& ring, int warp) {
  const u32 lane = threadIdx.x % 32;
  // The upper half of the warp reads its two terms in the other order, so that the halves meet in no bank.
  const bool upper = lane >= 16;
  const u32 start = offset_in_stage<false>(corner_of(warp).m + lane / 4, lane % 4 + 4 * upper);
  u32 a[FRAGMENTS][4][4];
#pragma unroll
  for (int i = 0; i < FRAGMENTS * 8; ++i) {
    u32 words[2];
    for (int j = 0; j < 2; ++j) {
      const u32 distance = offset_in_stage<false>(i / 8 * 64 + i % 2 * 8, i % 8 / 2 * 8 + 4 * j);
      load_shared(words[j], ring.a() + (start ^ distance % 1024) + distance / 1024 * 1024);
    }
    for (int j = 0; j < 2; ++j) a[i / 8][i % 8 / 2][2 * j + i % 2] = upper ? words[1 - j] : words[j];
  }
  wgmma_begin();
#pragma unroll
  for (int i = 0; i < 4 * FRAGMENTS; ++i)
    wgmma(sums[i % FRAGMENTS], a[i % FRAGMENTS][i / FRAGMENTS], descriptor<true>(ring.b(), i / FRAGMENTS));
  wgmma_commit();
  wgmma_wait<0>();
#pragma unroll
  for (auto& fragment : sums) settle(fragment);
}
#else
#define IN_FLIGHT (DTYPE != FP64)
#endif
