// The memory-bound kernels before and after the backward pass's main one. A block has one tile of queries of one
// head. Where dK and dV have sums too, the blocks of the first `kv_heads` heads look after them.
#include "attention/wgmma/backward/scratch.cuh"

constexpr int THREADS = 128;

INLINE void clear(TileSums& tile) {
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 8; ++i) tile.warps[threadIdx.x / 32].at[i][threadIdx.x % 32] = {};
}

// Computes the statistics, and clears the sums.
extern "C" __global__ void __launch_bounds__(THREADS)
    attention_begin_backward(const Matrix o, const Matrix d_o, const Matrix log_sum_exp, const Scratch scratch) {
  using Piece = Vector<In>;
  constexpr int ACROSS = HEAD_DIM / Piece::SIZE;
  constexpr int DOWN = THREADS / ACROSS;
  constexpr int PASSES = TOKENS / DOWN;
  const Place place = scratch.place_of(blockIdx.x);
  const int col = place.head * HEAD_DIM + threadIdx.x % ACROSS * Piece::SIZE;
  Statistics& statistics = scratch.statistics[blockIdx.x];
  await_previous_kernel();

  // Rows past the end repeat the last. An infinite log-sum-exp makes their weights zero.
  const auto row_at = [&](int query) { return min(place.row + query, int(scratch.seq_len) - 1); };
  Piece outputs[PASSES], gradients[PASSES];
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    const u64 row = u64(place.sequence) * scratch.seq_len + row_at(pass * DOWN + threadIdx.x / ACROSS);
    outputs[pass] = load_once<Piece>(o.at<In>(row, col));
    gradients[pass] = load_once<Piece>(d_o.at<In>(row, col));
  }
  if (threadIdx.x < TOKENS) {
    const float log = *log_sum_exp.at<float>(place.sequence * scratch.heads + place.head, row_at(threadIdx.x));
    const bool inside = place.row + threadIdx.x < scratch.seq_len;
    statistics.log2_sum_exp[Statistics::position(threadIdx.x)] = inside ? log * LOG2_E : -minus_infinity();
  }
  clear(scratch.dq[blockIdx.x]);
  if (scratch.dk && place.head < scratch.kv_heads) {
    clear(scratch.dk[scratch.key_tile(place)]);
    clear(scratch.dv[scratch.key_tile(place)]);
  }
#pragma unroll
  for (int pass = 0; pass < PASSES; ++pass) {
    float delta = 0;
#pragma unroll
    for (int i = 0; i < Piece::SIZE; ++i)
      delta += Input::widen(outputs[pass].at[i]) * Input::widen(gradients[pass].at[i]);
#pragma unroll
    for (int offset = ACROSS / 2; offset > 0; offset /= 2) delta += __shfl_xor_sync(~0u, delta, offset);
    if (threadIdx.x % ACROSS == 0) statistics.delta[Statistics::position(pass * DOWN + threadIdx.x / ACROSS)] = delta;
  }
}

INLINE void round_tile(const TileSums& tile, float scale, const TensorMap& map, Place place) {
  __shared__ __align__(1024) u8 staging[4][Staging::BYTES];
  const int warp = warp_index();
  Sums<HEAD_DIM> sums;
#pragma unroll
  for (int i = 0; i < HEAD_DIM / 2; i += 4) {
    const float4 four = load_once<float4>(&tile.warps[warp].at[i / 4][threadIdx.x % 32]);
    sums[i] = four.x;
    sums[i + 1] = four.y;
    sums[i + 2] = four.z;
    sums[i + 3] = four.w;
  }
  place.row += 16 * warp;
  store_rows(sums, scale, scale, {shared_address(staging[warp])}, map, place);
  await_staging();
}

// Scales and rounds the sums, into the gradients' own layout.
extern "C" __global__ void __launch_bounds__(THREADS)
    attention_end_backward(const __grid_constant__ TensorMap dq, const __grid_constant__ TensorMap dk,
                           const __grid_constant__ TensorMap dv, const Scratch scratch) {
  const u32 tile = gridDim.x - 1 - blockIdx.x;  // the last sums are the likeliest to be in L2
  const Place place = scratch.place_of(tile);
  await_previous_kernel();
  round_tile(scratch.dq[tile], SCALE, dq, place);
  if (scratch.dk && place.head < scratch.kv_heads) {
    round_tile(scratch.dk[scratch.key_tile(place)], SCALE, dk, place);
    round_tile(scratch.dv[scratch.key_tile(place)], 1, dv, place);
  }
}
