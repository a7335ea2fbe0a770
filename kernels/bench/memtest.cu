// One pass of the memory test: it verifies each 64-bit word, writes it, or verifies it and writes its complement.
//
// PATTERN  ADDRESS, INVERSIONS or RANDOM
// ACCESS   WRITE, INVERT or VERIFY
//
// As in stream.cu, small blocks run in address order, which is also the order that moving inversions need.
#include "common/matrix.cuh"

enum { ADDRESS, INVERSIONS, RANDOM };
enum { WRITE, INVERT, VERIFY };
constexpr int THREADS = 128;
constexpr int VECTORS = 4;
constexpr int MOST_FAULTS = 8;

// Laid out as the host's `FaultLog`.
struct FaultLog {
  u64 wrong_words;
  struct {
    u64 address, expected, found;
  } first[MOST_FAULTS];
};

INLINE ulonglong2 pattern(const ulonglong2* at, u64 seed) {
  const u64 address = reinterpret_cast<u64>(at);
  if constexpr (PATTERN == ADDRESS) return {address, address + 8};
  if constexpr (PATTERN == INVERSIONS) return {seed, seed};
  // SplitMix64's output function. A whole one for each word would take longer than the memory does.
  u64 z = seed + address;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  z ^= z >> 31;
  return {z, (z << 32 | z >> 32) * 0x9e3779b97f4a7c15ull};
}

INLINE void verify(const void* at, u64 expected, u64 found, FaultLog* log) {
  if (found == expected) return;
  const u64 index = atomicAdd(&log->wrong_words, 1);
  if (index < MOST_FAULTS) log->first[index] = {reinterpret_cast<u64>(at), expected, found};
}

// The memory holds, or is to hold, the pattern XOR `mask`. Without the second bound, NVRTC 12 spills to fit 16 blocks.
extern "C" __global__ void __launch_bounds__(THREADS, 12)
    memtest(ulonglong2* memory, u64 vectors, u64 seed, u64 mask, u32 descending, FaultLog* log) {
  const u64 block = descending ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const u64 first = block * THREADS * VECTORS + threadIdx.x;
  [[maybe_unused]] ulonglong2 found[VECTORS];
  if constexpr (ACCESS != WRITE) {
#pragma unroll
    for (int v = 0; v < VECTORS; ++v) found[v] = memory[min(first + v * THREADS, vectors - 1)];
  }
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    if (first + v * THREADS >= vectors) return;
    ulonglong2* const at = memory + first + v * THREADS;
    const ulonglong2 plain = pattern(at, seed);
    const ulonglong2 expected = {plain.x ^ mask, plain.y ^ mask};
    if constexpr (ACCESS != WRITE) {
      verify(&at->x, expected.x, found[v].x, log);
      verify(&at->y, expected.y, found[v].y, log);
    }
    // After the verification, since a store to a line whose load is still in flight halves the rate.
    if constexpr (ACCESS == INVERT) *at = {~expected.x, ~expected.y};
    if constexpr (ACCESS == WRITE) *at = expected;
  }
}
