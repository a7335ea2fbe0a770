// The host's `Pointwise` functions in fp64.
#include "check/values.cuh"

enum Function : u32 { SCALE, ADD_SCALED, GELU, GELU_GRADIENT, SWIGLU, SWIGLU_GRADIENT };

extern "C" __global__ void pointwise(Values target, Function function, double s, Values xs, Values ys, Values zs) {
  target.store_all([&](u64 row, u64 col) {
    const double x = xs.load(row, col), y = ys.load(row, col), z = zs.load(row, col);
    constexpr double ROOT = 0.7978845608028654;  // of 2 / pi
    const auto bend = [&] { return tanh(ROOT * (x + 0.044715 * x * x * x)); };
    switch (function) {
      case SCALE: return s * x;
      case ADD_SCALED: return x + s * y;
      case GELU: return x * (1 + bend()) / 2;
      case GELU_GRADIENT: return y * (1 + bend() + x * (1 - bend() * bend()) * ROOT * (1 + 0.134145 * x * x)) / 2;
      case SWIGLU: return y * x / (1 + exp(-x));
      default: return y * z * (1 + x / (1 + exp(x))) / (1 + exp(-x));
    }
  });
}
