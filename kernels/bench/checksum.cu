// Hashes a result chunk by chunk, and learns the hashes or compares them with those that it learnt. It also zeroes a
// sample of the result, so that an operation which leaves a part of it unwritten fails the next check.
//
// The chunks go from the last to the first, since the end of the result is still in L2.
//
// A check that `lags` reads the result of the operation before the last. It need not wait for the last, and runs on
// the SMs which that leaves idle. One block waits all the same, so that the next kernel comes after both.
#include "common/ptx.cuh"

constexpr int THREADS = 256;
constexpr int VECTORS = 8;
constexpr int SPOILT_SECTOR_STEP = 61;

// Laid out as the host's `Tally`.
struct Tally {
  u64 results, wrong_chunks, wrong_chunk;
};

// Each word has an odd factor of its own, so a change to any one word, or a swap of two, changes the sum.
INLINE u64 weighted(u32 word, u32 index) { return u64(word) * ((2 * index + 1) * 0x9e3779b9u); }

extern "C" __global__ void __launch_bounds__(THREADS)
    checksum(uint4* result, u64 vectors, u64* hashes, u32 learns, u32 lags, Tally* tally) {
  __shared__ u64 of_warp[THREADS / 32];
  const u32 chunk = gridDim.x - 1 - blockIdx.x;
  const u64 first = u64(chunk) * THREADS * VECTORS;
  const u32 count = min(vectors - first, u64(THREADS * VECTORS));
  if (lags) admit_next_kernel();
  else await_previous_kernel();
  uint4 data[VECTORS];
#pragma unroll
  for (int v = 0; v < VECTORS; ++v)
    data[v] = v * THREADS + threadIdx.x < count ? __ldcg(result + first + v * THREADS + threadIdx.x) : uint4{};
  u64 hash = 0;
#pragma unroll
  for (int v = 0; v < VECTORS; ++v) {
    const u32 index = 4 * (v * THREADS + threadIdx.x);
    hash += weighted(data[v].x, index) + weighted(data[v].y, index + 1) + weighted(data[v].z, index + 2) +
            weighted(data[v].w, index + 3);
  }
  hash = warp_sum(hash);
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = hash;
  __syncthreads();
  // A sector is two vectors.
  const u32 spoilt = 2 * (chunk % SPOILT_SECTOR_STEP + threadIdx.x / 2 * SPOILT_SECTOR_STEP) + threadIdx.x % 2;
  if (spoilt < count) result[first + spoilt] = {};
  if (threadIdx.x != 0) return;
  for (int warp = 1; warp < THREADS / 32; ++warp) hash += of_warp[warp];
  if (learns) hashes[chunk] = hash;
  else if (hash != hashes[chunk] && atomicAdd(&tally->wrong_chunks, 1) == 0) tally->wrong_chunk = chunk;
  if (chunk != 0) return;
  await_previous_kernel();
  ++tally->results;
}
