// A warpgroup's 64 rows of a matrix in registers, and the wgmma instructions that read and write them.
//
// A warp has 16 of the rows. Its sums 4j to 4j+3 are columns 8j + 2 (lane % 4) and the next, of row lane / 4 and of the
// row eight further down. Rounded in pairs, they are in the order in which wgmma takes its left operand, so the result
// of one GEMM feeds the next without leaving the registers.
#pragma once
#include "attention/wgmma/sync.cuh"
#include "attention/wgmma/tile.cuh"
#include "gemm/wgmma/operands.cuh"

template <int COLS>
using Sums = float[COLS / 2];

// Which of the thread's two rows a sum is in.
constexpr int half_of(int sum) { return sum / 2 % 2; }

// A sum's row in the warp's 16, and its column.
INLINE int row_of(int sum) { return threadIdx.x % 32 / 4 + 8 * half_of(sum); }
INLINE int col_of(int sum) { return sum / 4 * 8 + sum % 2 + threadIdx.x % 4 * 2; }

// How much a sum's column less its row exceeds that of the thread's first sum. A mask then takes one comparison with a
// constant for each sum.
constexpr int right_of_first(int sum) { return sum / 4 * 8 + sum % 2 - 8 * half_of(sum); }

// Sums rounded to 16 bits, in steps of 16 columns.
template <int COLS>
struct Rounded {
  static constexpr int STEPS = COLS / 16;
  u32 words[STEPS][4];

  INLINE void take(const Sums<COLS>& sums) {
#pragma unroll
    for (int i = 0; i < COLS / 4; ++i) words[i / 4][i % 4] = Input::pack(sums[2 * i], sums[2 * i + 1]);
  }

  INLINE float widened(int sum) const {
    const u32 word = words[sum / 8][sum / 2 % 4];
    if constexpr (DTYPE == BF16) return __uint_as_float(sum % 2 ? word & 0xffff0000 : word << 16);
    else return Input::widen(word >> sum % 2 * 16);
  }

  // Reads the warp's rows, which are the tile's first 16.
  template <int ROWS>
  INLINE void read(Tile<ROWS, COLS> tile) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) load_matrices<false>(words[step], tile.lane_address(step));
  }

  // Writes the warp's rows as the tile's first 16.
  template <int ROWS>
  INLINE void write(Tile<ROWS, COLS> tile) const {
#pragma unroll
    for (int step = 0; step < STEPS; ++step) store_matrices(tile.lane_address(step), words[step]);
  }
};

// A warp's way out to global memory.
using Staging = Tile<16>;

// Waits until all but the warp's last `PENDING` stores have read shared memory, which must outlive them.
template <int PENDING = 0>
INLINE void await_staging() {
  tma_store_wait<PENDING>();
  __syncwarp();
}

// Scales and rounds a warp's rows, and starts to store them at `place`. `upper` is the factor for the first eight.
INLINE void store_rows(const Sums<HEAD_DIM>& sums, float upper, float lower, Staging staging, const TensorMap& map,
                       Place place) {
  Sums<HEAD_DIM> scaled;
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 2; ++i) scaled[i] = sums[i] * (half_of(i) ? lower : upper);
  Rounded<HEAD_DIM> rounded;
  rounded.take(scaled);
  rounded.write(staging);
  fence_for_tma();
  __syncwarp();
  if (elect_one()) staging.store(map, place);
}

INLINE float minus_infinity() { return __uint_as_float(0xff800000); }

// Which way a GEMM sums over an operand in shared memory. The numbers are wgmma's.
enum Over { OVER_COLUMNS = 0, OVER_ROWS = 1 };

#if DTYPE == BF16
#define TYPES "k16.f32.bf16.bf16"
#else
#define TYPES "k16.f32.f16.f16"
#endif
#define WGMMA(cols, rest)                     \
  "{ .reg .pred add; setp.ne.u32 add, %2, 0;" \
  "wgmma.mma_async.sync.aligned.m64n" #cols TYPES " {" NAMES_##cols "}, " rest "; }"
// The first three operands are outputs only to give them fixed numbers.
#define OUTPUTS(cols) "+l"(a), "+l"(b), "+r"(add), OPERANDS_##cols

// sums = a b, or sums += a b, 16 terms deep, with both operands in shared memory.
template <Over A, Over B, int COUNT>
INLINE void wgmma(float (&sums)[COUNT], u64 a, u64 b, u32 add) {
  if constexpr (COUNT == 32)
    asm volatile(WGMMA(64, "%0, %1, add, 1, 1, %35, %36") : OUTPUTS(64) : "n"(int(A)), "n"(int(B)));
  else asm volatile(WGMMA(128, "%0, %1, add, 1, 1, %67, %68") : OUTPUTS(128) : "n"(int(A)), "n"(int(B)));
}

// sums = left b, or sums += left b, 16 terms deep, with `left` in registers.
template <Over B, int COUNT>
INLINE void wgmma(float (&sums)[COUNT], const u32 (&left)[4], u64 b, u32 add) {
  u64 a = 0;
#define INPUTS "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "n"(int(B))
  if constexpr (COUNT == 32) asm volatile(WGMMA(64, "{%35, %36, %37, %38}, %1, add, 1, 1, %39") : OUTPUTS(64) : INPUTS);
  else asm volatile(WGMMA(128, "{%67, %68, %69, %70}, %1, add, 1, 1, %71") : OUTPUTS(128) : INPUTS);
#undef INPUTS
}

// Starts sums += left right as one group, or sums = left right if they are `fresh`.
template <int DEPTH>
INLINE void start_adding(Sums<HEAD_DIM>& sums, const Rounded<DEPTH>& left, Tile<DEPTH> right, bool fresh = false) {
  wgmma_begin();
#pragma unroll
  for (int step = 0; step < DEPTH / 16; ++step)
    wgmma<OVER_ROWS>(sums, left.words[step], right.rows(step), step > 0 || !fresh);
  wgmma_commit();
}

template <int COUNT>
INLINE void clear(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] = 0;
  settle(sums);
}
