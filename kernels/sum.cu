// Adds the parts that other ranks have sent to a rank's own, rounding once. DTYPE is their type.
#include "common/ptx.cuh"

using Type = Element<DTYPE>;
using Lanes = Vector<Type::Stored>;

struct Parts {
  const Lanes* first[16];
};

extern "C" __global__ void sum(Lanes* own, u64 vectors, const __grid_constant__ Parts parts, u32 count) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (index >= vectors) return;
  Lanes lanes = own[index];
  Type::Sum sums[Lanes::SIZE];
  for (int i = 0; i < Lanes::SIZE; ++i) sums[i] = Type::widen(lanes.at[i]);
#pragma unroll 3
  for (u32 part = 0; part < count; ++part) {
    const Lanes other = load_once<Lanes>(parts.first[part] + index);
    for (int i = 0; i < Lanes::SIZE; ++i) sums[i] += Type::widen(other.at[i]);
  }
  for (int i = 0; i < Lanes::SIZE; ++i) lanes.at[i] = Type::narrow(sums[i]);
  own[index] = lanes;
}
