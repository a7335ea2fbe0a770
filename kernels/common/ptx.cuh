// The PTX instructions that CUDA C++ has no word for. Shared-memory addresses are 32-bit offsets.
#pragma once
#include "common/matrix.cuh"

// For building instruction names out of macros.
#define STRING_(x) #x
#define STRING(x) STRING_(x)
#define JOIN_(a, b) a##b
#define JOIN(a, b) JOIN_(a, b)

INLINE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The value, of which the compiler then knows nothing. That keeps arithmetic where it is written: out of a main loop,
// or behind one that has no registers to hold its results.
template <class T>
INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

// Programmatic dependent launch: once all blocks have called this, the next kernel starts while this one
// still runs. Its waiting blocks take every SM that is free.
INLINE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the previous kernel's writes are visible. Call it before any access to global memory.
INLINE void await_previous_kernel(bool admit_next = true) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  if (admit_next) admit_next_kernel();
}

// A 16-byte load of data that no thread writes. L2 fetches the whole 128-byte line.
template <class T>
INLINE Vector<T> load_read_only(const T* from) {
  union {
    u32 words[4];
    Vector<T> vector;
  } value;
  asm volatile("ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.words[0]), "=r"(value.words[1]), "=r"(value.words[2]), "=r"(value.words[3])
               : "l"(from));
  return value.vector;
}

// Accesses of 8 or 16 bytes that will not be repeated soon, so their lines leave the caches first.
template <class T>
union Bits {
  T value;
  uint2 two;
  uint4 four;
};

template <class T>
INLINE T load_once(const void* from) {
  Bits<T> bits;
  if constexpr (sizeof(T) == 8) bits.two = __ldcs(static_cast<const uint2*>(from));
  else bits.four = __ldcs(static_cast<const uint4*>(from));
  return bits.value;
}

template <class T>
INLINE void store_once(void* to, const T& value) {
  const Bits<T> bits{value};
  if constexpr (sizeof(T) == 8) __stcs(static_cast<uint2*>(to), bits.two);
  else __stcs(static_cast<uint4*>(to), bits.four);
}

template <class T>
INLINE T read_shared(u32 from) {
  Bits<T> bits;
  uint4& x = bits.four;
  if constexpr (sizeof(T) == 8)
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(x.x), "=r"(x.y) : "r"(from) : "memory");
  else
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(from)
                 : "memory");
  return bits.value;
}

// cp.async: global to shared memory without registers. Of 16 bytes, those after `bytes` become zero.

INLINE void copy_async(u32 to, const void* from, u32 bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(bytes) : "memory");
}

INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING>
INLINE void await_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
}

// Loads four 8x8 matrices of 16-bit elements. Each lane gives the address of one row.
template <bool TRANSPOSE>
INLINE void load_matrices(u32 (&to)[4], u32 row) {
#define LDMATRIX(form)                                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                       \
               : "r"(row)                                                                 \
               : "memory")
  if constexpr (TRANSPOSE) LDMATRIX(".trans");
  else LDMATRIX("");
#undef LDMATRIX
}

INLINE void load_shared(u32& to, u32 from) {
  asm volatile("ld.shared.u32 %0, [%1];" : "=r"(to) : "r"(from) : "memory");
}

INLINE void load_shared(double& to, u32 from) {
  asm volatile("ld.shared.f64 %0, [%1];" : "=d"(to) : "r"(from) : "memory");
}

INLINE float exp2_approx(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Named barriers, each of which completes when `COUNT` threads have arrived or synchronised.

template <int COUNT>
INLINE void named_sync(u32 name) {
  asm volatile("bar.sync %0, %1;" : : "r"(name), "n"(COUNT) : "memory");
}

template <int COUNT>
INLINE void named_arrive(u32 name) {
  asm volatile("bar.arrive %0, %1;" : : "r"(name), "n"(COUNT) : "memory");
}

// Flags between blocks.

INLINE void store_release(u32* flag, u32 value) {
  asm volatile("st.release.gpu.global.u32 [%0], %1;" : : "l"(flag), "r"(value) : "memory");
}

INLINE void increment_release(u32* count) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" : : "l"(count) : "memory");
}

// Reads a flag that something outside the kernel writes.
INLINE u32 load_acquire(const u32* flag) {
  u32 value;
  asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
  return value;
}

INLINE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// A whole warp waits until a count reaches `least`. The vote keeps the compiler sure that the warp stays together.
INLINE void await_count(const u32* count, u32 least) {
  u32 value;
  do asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(count) : "memory");
  while (__any_sync(~0u, value < least));
}
