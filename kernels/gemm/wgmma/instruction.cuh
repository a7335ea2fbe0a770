// The wgmma instruction: four warps multiply 64 rows of A by BN columns of B, 32 bytes deep,
// reading both from shared memory and summing in registers, while the threads go on.
//
// PROMOTES    the tensor cores sum fp8 to about 14 bits, so each stage's sums are added up in fp32
// A_IS_E5M2   A is a gradient, and only B is E4M3
#pragma once
#include "gemm/tma/ring.cuh"
#include "gemm/wgmma/operands.cuh"

// Each thread holds this many sums of a 64 x BN fragment. Sums 4j to 4j+3 are columns
// 8j + 2 (lane % 4) and the next, of rows lane / 4 and eight further down, in the warp's 16 rows.
constexpr int SUMS = BN / 2;
constexpr int COLUMN_STEP = 8;

// A consumer computes this many fragments of 64 rows; a warp holds 16 rows of each.
constexpr int FRAGMENTS = BM / 64 / CONSUMERS;
using Accumulators = float[FRAGMENTS][SUMS];

// A consumer warp's first row and column in the tile.
INLINE Tile corner_of(int warp) { return {warp / 4 * FRAGMENTS * 64 + warp % 4 * 16, 0}; }

// Only the 16-bit types can read an operand that is not K-major from shared memory.
#define TRANSPOSED_0 ", 1"
#define TRANSPOSED_1 ", 0"
#define TRANSPOSES JOIN(TRANSPOSED_, A_K_MAJOR) JOIN(TRANSPOSED_, B_K_MAJOR)
#if DTYPE == BF16
#define TYPES "k16.f32.bf16.bf16"
#elif DTYPE == FP16
#define TYPES "k16.f32.f16.f16"
#else
#undef TRANSPOSES
#define TRANSPOSES ""
#if DTYPE == TF32
#define TYPES "k8.f32.tf32.tf32"
#elif A_IS_E5M2
#define TYPES "k32.f32.e5m2.e4m3"
#else
#define TYPES "k32.f32.e4m3.e4m3"
#endif
#endif

#define WGMMA "wgmma.mma_async.sync.aligned.m64n" STRING(BN) TYPES " {" JOIN(NAMES_, BN) "}, "

// Describes the `step`th 32 bytes of K of an operand in shared memory, under the 128-byte swizzle.
// Groups of 8 rows lie 1024 bytes apart. Where K runs down the rows, each 64 columns are a box of
// 8192 bytes, and a step is 16 rows.
template <bool K_MAJOR>
INLINE u64 descriptor(u32 operand, int step) {
  constexpr u32 SWIZZLE_128 = 1u << 30;
  constexpr u32 GROUP_STRIDE = 1024 >> 4;
  constexpr u32 BOX_STRIDE = K_MAJOR ? 1 : 8192 >> 4;
  const u32 start = ((operand & 0x3ffff) >> 4) + step * ((K_MAJOR ? 32 : 2048) >> 4);
  return u64(SWIZZLE_128 | GROUP_STRIDE) << 32 | (start + (BOX_STRIDE << 16));
}

// sums = a b, or sums += a b. The first three operands are outputs only to give them fixed numbers.
INLINE void wgmma(float (&sums)[SUMS], u64 a, u64 b, u32 add) {
  asm volatile("{ .reg .pred add; setp.ne.u32 add, %2, 0;" WGMMA "%0, %1, add, 1, 1" TRANSPOSES "; }"
               : "+l"(a), "+l"(b), "+r"(add), JOIN(OPERANDS_, BN));
}

// Issues one instruction on the ring's current stage, for 64 rows of the tile from `row`.
INLINE void wgmma_on(float (&sums)[SUMS], const Ring& ring, u32 row, int step, bool add) {
  wgmma(sums, descriptor<A_K_MAJOR>(ring.a() + row * 128, step), descriptor<B_K_MAJOR>(ring.b(), step), add);
}

// Starts a consumer's share of the current stage as one group. A tile's `first` stage overwrites the sums.
INLINE void start_stage(Accumulators& sums, const Ring& ring, u32 row, bool first) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) {
#pragma unroll
    for (int fragment = 0; fragment < FRAGMENTS; ++fragment)
      wgmma_on(sums[fragment], ring, row + fragment * 64, step, step > 0 || !first);
  }
  wgmma_commit();
}

// Starts one fragment's sums of the current stage alone, to be promoted.
INLINE void start_part(float (&part)[SUMS], const Ring& ring, u32 row) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < 4; ++step) wgmma_on(part, ring, row, step, step > 0);
  wgmma_commit();
}
