// The host's `Pointwise` functions in fp64.
#include "check/values.cuh"

enum Function : u32 { SCALE, ADD_SCALED };

extern "C" __global__ void pointwise(Values target, Function function, double s, Values x, Values y, Values z) {
  target.store_all([&](u64 row, u64 col) {
    const double first = x.load(row, col);
    switch (function) {
      case SCALE: return s * first;
      default: return first + s * y.load(row, col);
    }
  });
}
