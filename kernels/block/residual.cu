// A residual connection that no norm follows. The matrices are whole rows. DTYPE is their type.
#include "common/ptx.cuh"

using Type = Element<DTYPE>;
using Lanes = Vector<Type::Stored>;

extern "C" __global__ void residual(const Lanes* input, const Lanes* branch, Lanes* sum, u64 vectors) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  await_previous_kernel();
  if (index >= vectors) return;
  Lanes x = load_once<Lanes>(input + index);
  const Lanes added = load_once<Lanes>(branch + index);
  for (int i = 0; i < Lanes::SIZE; ++i) x.at[i] = Type::narrow(Type::widen(x.at[i]) + Type::widen(added.at[i]));
  store_once(sum + index, x);
}
