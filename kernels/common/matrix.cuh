// Element types and matrix views, with no toolkit header.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define INLINE __device__ __forceinline__

// The host sets DTYPE to one of these names. The numbers are only for the preprocessor to compare.
#define FP64 1
#define FP32 2
#define TF32 3
#define FP16 4
#define BF16 5
#define FP8 6
#define E5M2 7

// A row-major view, laid out as the host's `Raw`. Rows of a GEMM's operands start on 16 bytes.
struct Matrix {
  void* data;
  u64 rows, cols;
  u64 pitch;  // elements from one row to the next

  template <class T>
  INLINE T* at(u64 row, u64 col) const {
    return static_cast<T*>(data) + row * pitch + col;
  }
};

// `Stored` is an element in memory and `Sum` the type that arithmetic on it is done in.
template <int TYPE>
struct Element;

template <>
struct Element<FP32> {
  using Stored = float;
  using Sum = float;
  static INLINE Sum widen(Stored x) { return x; }
  static INLINE Stored narrow(Sum x) { return x; }
};

template <>
struct Element<TF32> : Element<FP32> {};

template <>
struct Element<FP64> {
  using Stored = double;
  using Sum = double;
  static INLINE Sum widen(Stored x) { return x; }
  static INLINE Stored narrow(Sum x) { return x; }
};

template <>
struct Element<FP16> {
  using Stored = u16;
  using Sum = float;
  static INLINE Sum widen(Stored x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
  }
  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE Stored narrow(Sum x) { return pack(x, 0); }
};

template <>
struct Element<BF16> {
  using Stored = u16;
  using Sum = float;
  static INLINE Sum widen(Stored x) { return __uint_as_float(u32(x) << 16); }
  static INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE Stored narrow(Sum x) { return pack(x, 0); }
};

#if __CUDA_ARCH__ >= 890
template <>
struct Element<FP8> {
  using Stored = u8;
  using Sum = float;
  static INLINE Sum widen(Stored x) {
    u32 halves;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(x)));
    return Element<FP16>::widen(halves);
  }
  static INLINE u16 pack(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE Stored narrow(Sum x) { return pack(x, x); }
};

// E5M2 is the upper half of fp16.
template <>
struct Element<E5M2> {
  using Stored = u8;
  using Sum = float;
  static INLINE Sum widen(Stored x) { return Element<FP16>::widen(x << 8); }
  static INLINE u16 pack(float low, float high) {
    u16 pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static INLINE Stored narrow(Sum x) { return pack(x, x); }
};
#endif

// As many elements as one 16-byte access moves.
template <class T>
struct alignas(16) Vector {
  static constexpr int SIZE = 16 / sizeof(T);
  T at[SIZE];
};

template <class T>
INLINE T warp_sum(T value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(~0u, value, offset);
  return value;
}
