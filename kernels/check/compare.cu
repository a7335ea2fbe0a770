// The normwise error of each strip of 32 elements. Each warp reports its worst; the host merges them.
#include "check/values.cuh"

struct Deviation {
  double error, row, col, expected_squares, largest_expected;
};

extern "C" __global__ void compare(Values actual, Values expected, double floor, Deviation* of_warp) {
  const u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
  const u64 warps = u64(gridDim.x) * blockDim.x / 32;
  const u64 lane = threadIdx.x % 32;
  const u64 across = (actual.matrix.cols + 31) / 32;
  Deviation worst = {};
  double largest = 0;
  for (u64 strip = warp; strip < actual.matrix.rows * across; strip += warps) {
    const u64 row = strip / across;
    const u64 col = strip % across * 32;
    const bool inside = col + lane < actual.matrix.cols;
    const double want = inside ? expected.load(row, col + lane) : 0.0;
    const double miss = inside ? actual.load(row, col + lane) - want : 0.0;
    const double squares = warp_sum(want * want);
    double error = sqrt(warp_sum(miss * miss) / fmax(squares, floor * floor));
    if (error != error) error = __longlong_as_double(0x7ff0000000000000ll);
    if (error > worst.error) worst = {error, double(row), double(col), worst.expected_squares};
    worst.expected_squares += squares;
    largest = fmax(largest, fabs(want));
  }
  for (int offset = 16; offset > 0; offset /= 2) largest = fmax(largest, __shfl_xor_sync(~0u, largest, offset));
  worst.largest_expected = largest;
  if (lane == 0) of_warp[warp] = worst;
}
