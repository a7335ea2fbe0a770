// c = a, then STEPS times c = factor c + b. Its arithmetic intensity is whatever STEPS makes it.
//
// DTYPE    FP32 or FP64
// SOURCE   where each step takes b from: REGISTERS, SHARED or CACHE
#include "common/ptx.cuh"

using T = Element<DTYPE>::Stored;
using Lanes = Vector<T>;
enum { REGISTERS, SHARED, CACHE };
constexpr int THREADS = 256;
// Each thread has this many vectors, so that its multiply-adds do not wait for each other.
constexpr int EACH = 2;

// Reads past L1, however often it is asked for the same address.
INLINE Lanes read_l2(const Lanes* from) {
  Bits<Lanes> bits;
  uint4& x = bits.four;
  asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return bits.value;
}

INLINE Lanes read_shared_again(const Lanes* from) {
  Bits<Lanes> bits;
  uint4& x = bits.four;
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(shared_address(from))
               : "memory");
  return bits.value;
}

// The arrays are a whole number of blocks long.
extern "C" __global__ void __launch_bounds__(THREADS) fma_chain(const Lanes* a, const Lanes* b, Lanes* c) {
  __shared__ Lanes staged[SOURCE == SHARED ? EACH * THREADS : 1];
  const u64 first = u64(blockIdx.x) * THREADS * EACH + threadIdx.x;
  constexpr T factor = 1 - 0.5 / STEPS;  // the host's `FmaChain::factor`
  Lanes x[EACH], term[EACH];
#pragma unroll
  for (int v = 0; v < EACH; ++v) {
    x[v] = a[first + v * THREADS];
    term[v] = b[first + v * THREADS];
    if constexpr (SOURCE == SHARED) staged[threadIdx.x + v * THREADS] = term[v];
  }
#pragma unroll(SOURCE == REGISTERS ? 64 : 4)
  for (int step = 0; step < STEPS; ++step) {
#pragma unroll
    for (int v = 0; v < EACH; ++v) {
      if constexpr (SOURCE == SHARED) term[v] = read_shared_again(staged + threadIdx.x + v * THREADS);
      if constexpr (SOURCE == CACHE) term[v] = read_l2(b + first + v * THREADS);
#pragma unroll
      for (int i = 0; i < Lanes::SIZE; ++i) x[v].at[i] = fma(x[v].at[i], factor, term[v].at[i]);
    }
  }
#pragma unroll
  for (int v = 0; v < EACH; ++v) c[first + v * THREADS] = x[v];
}
