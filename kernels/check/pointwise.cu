// The host's `Pointwise` functions in fp64.
#include "check/values.cuh"

// Numbered as in the host's `reference::pointwise`.
enum Function : u32 {
  SCALE = 0,
  ADD_SCALED = 1,
  GELU = 2,
  GELU_GRADIENT = 3,
  SWIGLU = 4,
  SWIGLU_GRADIENT = 5,
  OFFSET = 6,
  MULTIPLY = 7,
  INVERSE_ROOT = 8
};

extern "C" __global__ void pointwise(Values target, Function function, double s, Values xs, Values ys, Values zs) {
  target.store_all([&](u64 row, u64 col) {
    const double x = xs.load(row, col);
    const double y = ys.load(row, col);
    const double z = zs.load(row, col);
    constexpr double ROOT = 0.7978845608028654;  // of 2 / pi
    const auto bend = [&] { return tanh(ROOT * (x + 0.044715 * x * x * x)); };
    switch (function) {
      case SCALE: return s * x;
      case ADD_SCALED: return x + s * y;
      case GELU: return x * (1 + bend()) / 2;
      case GELU_GRADIENT: return y * (1 + bend() + x * (1 - bend() * bend()) * ROOT * (1 + 0.134145 * x * x)) / 2;
      case SWIGLU: return y * x / (1 + exp(-x));
      case SWIGLU_GRADIENT: return y * z * (1 + x / (1 + exp(x))) / (1 + exp(-x));
      case OFFSET: return x + s;
      case MULTIPLY: return x * y;
      case INVERSE_ROOT: return 1 / sqrt(x);
      default: __trap(); __builtin_unreachable();
    }
  });
}
