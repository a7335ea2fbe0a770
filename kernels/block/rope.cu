// Rotary position embedding: turns each pair of neighbouring columns. A thread takes 16 bytes. DTYPE is their type.
#include "common/ptx.cuh"

using Type = Element<DTYPE>;
using Lanes = Vector<Type::Stored>;

// `table` has a row per position and a head's columns: each pair's cosine, then its sine.
extern "C" __global__ void rope(Matrix input, Matrix output, Matrix table) {
  const u32 across = input.cols / Lanes::SIZE;
  const u32 blocks_per_row = (across + blockDim.x - 1) / blockDim.x;
  const u32 row = blockIdx.x / blocks_per_row;
  const u32 col = (blockIdx.x % blocks_per_row * blockDim.x + threadIdx.x) * Lanes::SIZE;
  await_previous_kernel();
  if (col >= input.cols) return;
  Lanes x = load_once<Lanes>(input.at<Type::Stored>(row, col));
  struct alignas(16) Turns {
    Type::Sum at[Lanes::SIZE];
  };
  const Turns turns =
      *reinterpret_cast<const Turns*>(table.at<Type::Sum>(row % u32(table.rows), col % u32(table.cols)));
#pragma unroll
  for (int i = 0; i < Lanes::SIZE; i += 2) {
    const Type::Sum first = Type::widen(x.at[i]);
    const Type::Sum second = Type::widen(x.at[i + 1]);
    const Type::Sum cosine = turns.at[i];
    const Type::Sum sine = turns.at[i + 1];
    x.at[i] = Type::narrow(first * cosine - second * sine);
    x.at[i + 1] = Type::narrow(first * sine + second * cosine);
  }
  *reinterpret_cast<Lanes*>(output.at<Type::Stored>(row, col)) = x;
}
