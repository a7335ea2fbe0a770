// The largest magnitude of a bf16 tensor, found by whichever kernel has its elements in registers anyway.
#pragma once
#include "common/ptx.cuh"

struct Maximum {
  u32 pair = 0;  // two running maxima, whose signs mean nothing

  INLINE void include(u32 elements) { asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(elements)); }

  // Includes the first `count` elements of a vector. The others lie in a row's padding, which may hold anything.
  template <class T>
  INLINE void include(const T& vector, int count) {
    constexpr int WORDS = sizeof(T) / 4;
    u32 words[WORDS];
    memcpy(words, &vector, sizeof(T));
    if (count < 2 * WORDS) {
#pragma unroll
      for (int i = 0; i < WORDS; ++i) words[i] &= count > 2 * i + 1 ? ~0u : count > 2 * i ? 0xffff : 0;
    }
#pragma unroll
    for (int i = 0; i < WORDS; ++i) include(words[i]);
  }

  // A whole warp raises the float at `maximum`. Floats that are not negative are ordered as their bits are.
  INLINE void raise_from_warp(u32* maximum) const {
    const u32 bits = __reduce_max_sync(~0u, max(pair << 16 & 0x7fff0000, pair & 0x7fff0000));
    if (threadIdx.x % 32 == 0) atomicMax(maximum, bits);
  }

  // A whole block raises the float at `maximum`, with one atomic operation.
  INLINE void raise_from_block(u32* maximum) const {
    __shared__ u32 of_block;
    if (threadIdx.x == 0) of_block = 0;
    __syncthreads();
    raise_from_warp(&of_block);
    __syncthreads();
    if (threadIdx.x == 0) atomicMax(maximum, of_block);
  }
};
