// The PTX instructions that came with Hopper: clusters, barriers in shared memory, TMA, and wgmma's ordering.
#pragma once
#include "common/ptx.cuh"

// Clusters.

INLINE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The halves of a barrier for the cluster's threads that have not exited. `cluster_publish` arrives, and also
// makes the thread's writes to shared memory visible to those that wait.
INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
INLINE void cluster_publish() { asm volatile("barrier.cluster.arrive.release;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

INLINE void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// Reads the shared memory of a block of the cluster.
INLINE float4 read_shared_of(u32 block, u32 from) {
  float4 x;
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %4, %5;"
      "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
      : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w)
      : "r"(from), "r"(block)
      : "memory");
  return x;
}

// A barrier for the block's first `COUNT` threads.
template <int COUNT>
INLINE void sync_first() {
  asm volatile("bar.sync 1, %0;" : : "n"(COUNT) : "memory");
}

// True in one lane of a converged warp. The compiler then knows that the branch has one thread.
INLINE bool elect_one() {
  u32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

// A warpgroup gives registers back, or takes those that another gave back.

template <int REGISTERS>
INLINE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

template <int REGISTERS>
INLINE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(REGISTERS));
}

// Barriers in shared memory. A phase ends when all arrivals and all expected bytes are in.

INLINE void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(barrier), "r"(arrivals));
}

INLINE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void barrier_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" : : "r"(barrier), "r"(bytes) : "memory");
}

INLINE void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(barrier) : "memory");
}

INLINE void barrier_arrive_in(u32 barrier, u32 block) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
      "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
      :
      : "r"(barrier), "r"(block)
      : "memory");
}

INLINE void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "  @!done bra again; }"
      :
      : "r"(barrier), "r"(parity)
      : "memory");
}

// TMA: one thread moves a box of a matrix. Parts outside the matrix load as zero and are not stored.

struct alignas(64) TensorMap {
  u64 opaque[16];
};

INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" : : "l"(&map)); }

INLINE void tma_load(u32 to, const TensorMap& map, int row, int col, u32 barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :
               : "r"(to), "l"(&map), "r"(col), "r"(row), "r"(barrier)
               : "memory");
}

// Brings a box into L2 only. Every write to the GPU's memory passes through L2, so this cannot make a later load
// stale, and is safe before `await_previous_kernel`.
INLINE void tma_prefetch(const TensorMap& map, int row, int col) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];"
               :
               : "l"(&map), "r"(col), "r"(row)
               : "memory");
}

// Delivers the box, and its bytes to the barrier, at the same addresses in each of `blocks`.
INLINE void tma_multicast(u32 to, const TensorMap& map, int row, int col, u32 barrier, u16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;"
      :
      : "r"(to), "l"(&map), "r"(col), "r"(row), "r"(barrier), "h"(blocks)
      : "memory");
}

// With `EVICT_FIRST`, the box leaves L2 before anything else does.
template <bool EVICT_FIRST>
INLINE void tma_store(const TensorMap& map, int row, int col, u32 from) {
  u64 policy;
  if constexpr (EVICT_FIRST) asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  else asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2}], [%3], %4;\n"
      "cp.async.bulk.commit_group;"
      :
      : "l"(&map), "r"(col), "r"(row), "r"(from), "l"(policy)
      : "memory");
}

// Stores contiguous bytes, a multiple of 16.
INLINE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;"
      :
      : "l"(to), "r"(from), "r"(bytes)
      : "memory");
}

// Adds contiguous floats to those in global memory, atomically. It is waited for like a store.
INLINE void bulk_add(float* to, u32 from, u32 bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;\n"
      "cp.async.bulk.commit_group;"
      :
      : "l"(to), "r"(from), "r"(bytes)
      : "memory");
}

// Loads contiguous bytes, a multiple of 16.
INLINE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(to), "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Waits until at most `PENDING` of this thread's stores still have to read shared memory.
template <int PENDING>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
}

// Orders TMA's accesses to global memory with this thread's own.
INLINE void fence_global_for_tma() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Waits until this thread's stores have been written.
INLINE void tma_store_complete() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
  fence_global_for_tma();
}

// Makes this thread's writes to shared memory visible to TMA.
INLINE void fence_for_tma() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Stores four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
INLINE void store_matrices(u32 row, const u32* fragments) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(row), "r"(fragments[0]), "r"(fragments[1]), "r"(fragments[2]), "r"(fragments[3])
               : "memory");
}

// Stores two 8x8 matrices of 16-bit elements. Each of the first 16 lanes gives the address of one row.
template <bool TRANSPOSE>
INLINE void store_two_matrices(u32 row, u32 first, u32 second) {
#define STMATRIX(form)                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x2" form ".shared.b16 [%0], {%1, %2};" \
               :                                                                  \
               : "r"(row), "r"(first), "r"(second)                                \
               : "memory")
  if constexpr (TRANSPOSE) STMATRIX(".trans");
  else STMATRIX("");
#undef STMATRIX
}

INLINE void store_shared(u32 to, float value) {
  asm volatile("st.shared.f32 [%0], %1;" : : "r"(to), "f"(value) : "memory");
}

INLINE void store_shared(u32 to, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" : : "r"(to), "f"(first), "f"(second) : "memory");
}

INLINE void store_shared(u32 to, double value) {
  asm volatile("st.shared.f64 [%0], %1;" : : "r"(to), "d"(value) : "memory");
}

INLINE void store_shared(u32 to, double first, double second) {
  asm volatile("st.shared.v2.f64 [%0], {%1, %2};" : : "r"(to), "d"(first), "d"(second) : "memory");
}

INLINE void store_shared(u32 to, float4 x) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "r"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w)
               : "memory");
}

// wgmma runs asynchronously, in groups that complete in order.

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most `PENDING` committed groups are still running.
template <int PENDING>
INLINE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving reads of `sums` above the wait that completes them.
template <int COUNT>
INLINE void settle(float (&sums)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}
