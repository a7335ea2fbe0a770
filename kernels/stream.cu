// STREAM-style kernels. DTYPE is FP32 or FP64.
//
// Each thread moves one 16-byte vector of each array, in small blocks. Blocks then run in address
// order, so DRAM sees long runs of reads and of writes; a grid-stride loop scatters them.
#include "common/ptx.cuh"

using T = Element<DTYPE>::Stored;
using Lanes = Vector<T>;

template <class Function>
INLINE void map(const T* a, const T* b, T* c, u64 count, Function function) {
  const u64 first = (u64(blockIdx.x) * blockDim.x + threadIdx.x) * Lanes::SIZE;
  if (first + Lanes::SIZE <= count) {
    const Lanes x = *reinterpret_cast<const Lanes*>(a + first);
    const Lanes y = *reinterpret_cast<const Lanes*>(b + first);
    Lanes result;
    for (int i = 0; i < Lanes::SIZE; ++i) result.at[i] = function(x.at[i], y.at[i]);
    *reinterpret_cast<Lanes*>(c + first) = result;
  } else {
    for (u64 i = first; i < count; ++i) c[i] = function(a[i], b[i]);
  }
}

#define MAP(name, expression)                                                                                     \
  extern "C" __global__ void name(const T* __restrict__ a, const T* __restrict__ b, T* __restrict__ c, u64 count, \
                                  double scalar) {                                                                \
    [[maybe_unused]] const T s = scalar;                                                                          \
    map(a, b, c, count, [=](T x, T y) { return expression; });                                                    \
  }

MAP(stream_copy, x)
MAP(stream_scale, s* x)
MAP(stream_add, x + y)
MAP(stream_triad, x + s * y)

constexpr int DOT_THREADS = 512;
constexpr int DOT_VECTORS = 4;

// The sum over the block, in thread 0.
INLINE double block_sum(double value) {
  __shared__ double of_warp[DOT_THREADS / 32];
  value = warp_sum(value);
  __syncthreads();
  if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  return warp_sum(threadIdx.x < DOT_THREADS / 32 ? of_warp[threadIdx.x] : 0.0);
}

// A few products are added in T and the rest in fp64, so fp32 stays accurate at any length.
// The last block to finish adds the blocks' sums, in a fixed order. `finished` is zero between launches.
extern "C" __global__ void __launch_bounds__(DOT_THREADS)
    stream_dot(const T* __restrict__ a, const T* __restrict__ b, double* result, u64 count, double* of_block,
               u32* finished) {
  constexpr u64 RUN = DOT_THREADS * DOT_VECTORS * Lanes::SIZE;
  const u64 runs = count / RUN;
  double sum = 0;
  for (u64 run = blockIdx.x; run < runs; run += gridDim.x) {
    Lanes x[DOT_VECTORS], y[DOT_VECTORS];
#pragma unroll
    for (int v = 0; v < DOT_VECTORS; ++v) {
      x[v] = reinterpret_cast<const Lanes*>(a + run * RUN)[v * DOT_THREADS + threadIdx.x];
      y[v] = reinterpret_cast<const Lanes*>(b + run * RUN)[v * DOT_THREADS + threadIdx.x];
    }
    T part = 0;
#pragma unroll
    for (int i = 0; i < DOT_VECTORS * Lanes::SIZE; ++i)
      part += x[i / Lanes::SIZE].at[i % Lanes::SIZE] * y[i / Lanes::SIZE].at[i % Lanes::SIZE];
    sum += part;
  }
  for (u64 i = runs * RUN + blockIdx.x * DOT_THREADS + threadIdx.x; i < count; i += gridDim.x * DOT_THREADS)
    sum += a[i] * b[i];

  sum = block_sum(sum);
  bool last = false;
  if (threadIdx.x == 0) {
    of_block[blockIdx.x] = sum;
    __threadfence();
    last = atomicInc(finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  if (!__syncthreads_or(last)) return;
  sum = 0;
  for (u32 block = threadIdx.x; block < gridDim.x; block += DOT_THREADS) sum += __ldcg(of_block + block);
  sum = block_sum(sum);
  if (threadIdx.x == 0) *result = sum;
}
