// Seeded random data, the same as the host's `Random`, and constants.
#include "check/values.cuh"

struct Span {
  u64 start, step;
};

INLINE u64 mix(u64 seed, u64 index) {
  u64 z = seed + (index + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

extern "C" __global__ void fill_random(Values target, u64 seed, double amplitude, Span rows, Span cols) {
  target.store_all([&](u64 row, u64 col) {
    const long long bits = mix(mix(seed, rows.start + row * rows.step), cols.start + col * cols.step);
    return double(bits) * (amplitude * 0x1p-63);
  });
}

extern "C" __global__ void fill_constant(Values target, double value) {
  target.store_all([&](u64, u64) { return value; });
}
