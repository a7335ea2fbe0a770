// How a warp's sums leave its registers. Warps do this on their own, with no barrier between them.
#pragma once
#include "gemm/wgmma/instruction.cuh"

// C leaves in chunks of 16 rows, through two staging buffers per warp.
constexpr int CHUNK_BYTES = BN * sizeof(Out) % 128 == 0 ? 128 : 64;
constexpr int CHUNK_COLS = CHUNK_BYTES / sizeof(Out);
constexpr int CHUNKS_ACROSS = BN / CHUNK_COLS;
constexpr int CHUNKS = FRAGMENTS * CHUNKS_ACROSS;
constexpr u32 STAGING_BYTES = 2 * 16 * CHUNK_BYTES;

// A finished tile in the output type.
struct Finished {
  static constexpr int WORDS = CHUNK_BYTES / 8;  // of one chunk, in one thread
  u32 words[CHUNKS][WORDS];
  int row, col;  // of the warp's first element

  INLINE int row_of(int chunk) const { return row + chunk / CHUNKS_ACROSS * 64; }
  INLINE int col_of(int chunk) const { return col + chunk % CHUNKS_ACROSS * CHUNK_COLS; }

  INLINE void take(const Accumulators& sums, int chunk) {
#pragma unroll
    for (int word = 0; word < WORDS; ++word) {
      const int first = (chunk * WORDS + word) * (4 / sizeof(Out));
      const float* from = &sums[first / SUMS][first % SUMS];
#if DTYPE == TF32
      words[chunk][word] = __float_as_uint(from[0]);
#else
      words[chunk][word] = Output::pack(from[0], from[1]);
#endif
    }
  }
};

// A warp's staging buffers, in the swizzle that keeps its writes free of bank conflicts.
struct Staging {
  u32 base;
  u32 turn = 0;

  static INLINE u32 swizzled(u32 row, u32 byte) {
    const u32 offset = row * CHUNK_BYTES + byte;
    return offset ^ (offset >> 3 & (CHUNK_BYTES - 16));
  }

  // The buffer that was filled last.
  INLINE u32 buffer() const { return base + turn; }

  // Puts a chunk in the other buffer, for TMA or for any lane to read.
  INLINE void fill(const u32 (&words)[Finished::WORDS]) {
    const u32 lane = threadIdx.x % 32;
    const u32 buffer = base + (turn ^= STAGING_BYTES / 2);
    tma_store_wait<1>();
    __syncwarp();
#pragma unroll
    for (int step = 0; step < CHUNK_BYTES / 32; ++step) {
      const u32* four = &words[4 * step];
      if constexpr (sizeof(Out) == 2) {
        store_matrices(buffer + swizzled(lane % 16, 32 * step + lane / 16 * 16), four);
      } else {
        for (int half = 0; half < 2; ++half) {
          store_shared(buffer + swizzled(lane / 4 + 8 * half, 32 * step + lane % 4 * 8),
                       __uint_as_float(four[2 * half]), __uint_as_float(four[2 * half + 1]));
        }
      }
    }
    fence_for_tma();
    __syncwarp();
  }

  // Shared memory must outlive the stores that read it.
  INLINE void finish() const { tma_store_wait<0>(); }
};

// Split-K: writes fp32 sums to the `split`th of the matrices stacked in `partials`.
INLINE void store_split(const Accumulators& sums, const Matrix& partials, int split, int row, int col) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < FRAGMENTS * SUMS; i += 2) {
    const int within = i % SUMS;
    const u64 r = row + i / SUMS * 64 + lane / 4 + within % 4 * 4;
    const u64 c = col + within / 4 * 8 + lane % 4 * 2;
    if (r < partials.rows && c < partials.cols) {
      *reinterpret_cast<float2*>(partials.at<float>(split * partials.rows + r, c)) = {sums[i / SUMS][within],
                                                                                      sums[i / SUMS][within + 1]};
    }
  }
}
