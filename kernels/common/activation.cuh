// An MLP's activation and its gradient, on 16 bytes of Z at a time. Both are sigmoid gates:
//
//   GELU    h = z sigmoid(2 sqrt(2 / pi) (z + 0.044715 z^3)), which is its usual tanh form
//   SwiGLU  h = g sigmoid(g) u, where each feature's g and u are neighbours in Z
//
// GATED   SwiGLU rather than GELU
#pragma once
#include "common/gemm.cuh"
#include "fp8/maximum.cuh"

// Elements of Z for each element of H.
constexpr int FOLD = GATED ? 2 : 1;

using Wide = Vector<Out>;
struct alignas(16 / FOLD) Narrow {
  Out at[Wide::SIZE / FOLD];
};

INLINE Sum sigmoid(Sum x) {
  // The approximate instructions are far more exact than a 16-bit result.
  if constexpr (sizeof(Out) == 2) {
    float power, result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(-1.44269504f * float(x)));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1 + power));
    return result;
  } else {
    return 1 / (1 + exp(-x));
  }
}

constexpr Sum LINEAR = 1.5957691216057308;
constexpr Sum CUBIC = 0.044715 * 1.5957691216057308;

INLINE Narrow activate(const Wide& z) {
  Narrow h;
#pragma unroll
  for (int i = 0; i < Wide::SIZE / FOLD; ++i) {
    const Sum x = Output::widen(z.at[FOLD * i]);
    h.at[i] = Output::narrow(GATED ? x * sigmoid(x) * Output::widen(z.at[FOLD * i + GATED])
                                   : x * sigmoid(x * (LINEAR + CUBIC * x * x)));
  }
  return h;
}

INLINE Wide gradient(const Wide& z, const Narrow& dh) {
  Wide dz;
#pragma unroll
  for (int i = 0; i < Wide::SIZE / FOLD; ++i) {
    const Sum x = Output::widen(z.at[FOLD * i]);
    const Sum outer = Output::widen(dh.at[i]);
    const Sum gate = sigmoid(GATED ? x : x * (LINEAR + CUBIC * x * x));
    const Sum open = outer * gate;
    if constexpr (GATED) {
      dz.at[FOLD * i] = Output::narrow(open * Output::widen(z.at[FOLD * i + GATED]) * (1 + x - x * gate));
      dz.at[FOLD * i + GATED] = Output::narrow(open * x);
    } else {
      dz.at[i] = Output::narrow(open * (1 + (x - x * gate) * (LINEAR + 3 * CUBIC * x * x)));
    }
  }
  return dz;
}

// Stores a vector of H or of dZ. In an fp8 layer it will be cast, so it also counts toward the maximum.
template <class T>
INLINE void store_result(const Matrix& target, u64 row, u64 col, const T& vector, Maximum& largest) {
  store_once(target.at<Out>(row, col), vector);
  if constexpr (SCALED) largest.include(vector, int(target.cols) - int(col));
}
