// Reference kernels that read other columns than the one that they write.
#include "check/values.cuh"

// Copies every `step`th column.
extern "C" __global__ void select_columns(Values target, Values source, u64 step) {
  target.store_all([&](u64 row, u64 col) { return source.load(row, col * step); });
}

extern "C" __global__ void transpose(Values target, Values source) {
  target.store_all([&](u64 row, u64 col) { return source.load(col, row); });
}

// The host's `Rope` in fp64, on the rows of the tokens `first_token`, `first_token + token_step` and so on.
extern "C" __global__ void rotate(Values target, Values source, u64 first_token, u64 token_step, u64 first_col,
                                  u64 seq_len, u64 head_dim, double theta, double direction) {
  target.store_all([&](u64 row, u64 col) {
    const float frequency = pow(theta, -double((first_col + col) % head_dim / 2 * 2) / head_dim);
    const double angle = direction * ((first_token + row * token_step) % seq_len) * frequency;
    return source.load(row, col) * cos(angle) + source.load(row, col ^ 1) * sin(col % 2 ? angle : -angle);
  });
}
