// The activation or its gradient as a pass of its own, after a GEMM that does not fuse it.
//
// A thread takes 16 bytes of Z. Matrices are whole rows, so a row's last vector ends in its padding.
#include "common/activation.cuh"

// GRADIENT: target = dZ, from Z and c = dH. Otherwise: target = H, from Z.
// SCALED: `maximum` is raised to the largest magnitude in the target.
extern "C" __global__ void activation(Matrix z, Matrix c, Matrix target, u32* maximum) {
  const u64 across = (z.cols + Wide::SIZE - 1) / Wide::SIZE;
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 row = index / across;
  const u64 col = index % across * Wide::SIZE;
  await_previous_kernel();
  Maximum largest;
  if (row < z.rows) {
    const Wide wide = load_once<Wide>(z.at<Out>(row, col));
    if constexpr (GRADIENT)
      store_result(target, row, col, gradient(wide, load_once<Narrow>(c.at<Out>(row, col / FOLD))), largest);
    else store_result(target, row, col / FOLD, activate(wide), largest);
  }
  if constexpr (SCALED) largest.raise_from_block(maximum);
}
