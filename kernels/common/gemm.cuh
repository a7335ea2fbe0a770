// What every GEMM kernel is compiled with: C[M,N] = A B, summed over K.
//
// DTYPE      the type of A and B
// A_K_MAJOR  A is stored as [M,K] rather than [K,M]
// B_K_MAJOR  B is stored as [N,K] rather than [K,N]
// SCALED     A and B are an fp8 layer's casts. Only wgmma.cu and activation.cu take those
#pragma once
#include "common/ptx.cuh"

using Input = Element<DTYPE>;
using Output = Element<DTYPE == FP8 ? BF16 : DTYPE>;
using In = Input::Stored;
using Out = Output::Stored;
using Sum = Input::Sum;

struct Tile {
  int m, n;
};

// The `index`th tile of a grid, walking down `group` rows of tiles before moving across.
// Tiles that run at the same time then form a compact block, which shares its operands in L2.
// Every other band runs backwards, so it starts on the columns of B that the last one ended on.
INLINE Tile nth_tile(u32 index, u32 tiles_m, u32 tiles_n, u32 group) {
  const u32 band = index / (group * tiles_n);
  const u32 within = index % (group * tiles_n);
  const u32 height = min(group, tiles_m - band * group);
  const u32 across = within / height;
  return {int(band * group + within % height), int(band % 2 ? tiles_n - 1 - across : across)};
}
