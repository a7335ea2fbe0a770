// Matrices whose type is known only at run time, read and written as fp64. For untimed kernels.
#pragma once
#include "common/matrix.cuh"

// A name of up to eight letters, as the host passes it.
constexpr u64 packed(const char* name) { return *name ? u64(*name) | packed(name + 1) << 8 : 0; }

struct Values {
  Matrix matrix;
  u64 dtype;  // its name, packed

  template <class Visit>
  INLINE auto with_type(Visit visit) const {
    switch (dtype) {
      case packed("fp64"): return visit(Element<FP64>{});
      case packed("fp32"):
      case packed("tf32"): return visit(Element<FP32>{});
      case packed("fp16"): return visit(Element<FP16>{});
      case packed("bf16"): return visit(Element<BF16>{});
#if __CUDA_ARCH__ >= 890
      case packed("fp8"): return visit(Element<FP8>{});
      case packed("e5m2"): return visit(Element<E5M2>{});
#endif
      default: __trap(); __builtin_unreachable();
    }
  }

  INLINE double load(u64 row, u64 col) const {
    return with_type(
        [&](auto type) -> double { return type.widen(*matrix.at<typename decltype(type)::Stored>(row, col)); });
  }

  INLINE void store(u64 row, u64 col, double value) const {
    with_type([&](auto type) { *matrix.at<typename decltype(type)::Stored>(row, col) = type.narrow(value); });
  }

  // Writes `value(row, col)` to every element, across a grid of any size.
  template <class Value>
  INLINE void store_all(Value value) const {
    const u64 threads = u64(gridDim.x) * blockDim.x;
    for (u64 i = u64(blockIdx.x) * blockDim.x + threadIdx.x; i < matrix.rows * matrix.cols; i += threads) {
      const u64 row = i / matrix.cols;
      const u64 col = i % matrix.cols;
      store(row, col, value(row, col));
    }
  }
};
