// Online softmax over a thread's two rows, in powers of two.
//
// The weights of a row need only share a reference that keeps them in range, not the row's true maximum. So a tile is
// weighed against the reference that the row has, and the sum of its weights tells whether any was too large. Only then
// is its maximum found, the output rescaled and the tile weighed again.
#pragma once
#include "attention/wgmma/fragment.cuh"

constexpr int BLOCK = 128;  // queries in a task, and keys in a step
using Scores = Sums<BLOCK>;
using Weights = Rounded<BLOCK>;

struct Softmax {
  static constexpr float TO_LOG2 = SCALE * LOG2_E;
  static constexpr float LIMIT = 8192;  // of a tile's weights in one thread, well inside fp16's range

  float reference[2];
  float total[2];  // of this thread's weights, a quarter of the row's

  // Starts the rows on their tile on the diagonal. The warp's rows begin at `row` of that tile.
  INLINE void start(Scores& scores, int row, Weights& weights) {
    const int last = row + row_of(0) - col_of(0);
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i)
      if (right_of_first(i) > last) scores[i] = minus_infinity();
#pragma unroll
    for (int half = 0; half < 2; ++half) reference[half] = row_max(scores, half);
    weigh(scores, weights, total);
  }

  // Adds a tile to the rows. `output` holds the share of all tiles before it.
  INLINE void extend(const Scores& scores, Weights& weights, Sums<HEAD_DIM>& output) {
    float added[2];
    weigh(scores, weights, added);
    if (__any_sync(~0u, added[0] + added[1] > LIMIT)) {
      raise_reference(scores, output);
      weigh(scores, weights, added);
    }
    total[0] += added[0];
    total[1] += added[1];
  }

  INLINE float row_total(int half) const {
    const float pair = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }

 private:
  // The highest scaled score in one of the thread's rows.
  static INLINE float row_max(const Scores& scores, int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
#pragma unroll
    for (int i = 4 + 2 * half; i < BLOCK / 2; i += 4) {
      even = fmaxf(even, scores[i]);
      odd = fmaxf(odd, scores[i + 1]);
    }
    const float own = fmaxf(even, odd) * TO_LOG2;
    const float pair = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
    return fmaxf(pair, __shfl_xor_sync(~0u, pair, 2));
  }

  INLINE void raise_reference(const Scores& scores, Sums<HEAD_DIM>& output) {
    float shrink[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float raised = fmaxf(reference[half], row_max(scores, half));
      shrink[half] = exp2_approx(reference[half] - raised);
      total[half] *= shrink[half];
      reference[half] = raised;
    }
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; ++i) output[i] *= shrink[half_of(i)];
  }

  INLINE void weigh(const Scores& scores, Weights& weights, float (&sums)[2]) const {
    Scores exact;
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) {
      exact[i] = exp2_approx(fmaf(scores[i], TO_LOG2, -reference[half_of(i)]));
      sums[half_of(i)] = i == 0 || i == 2 ? exact[i] : sums[half_of(i)] + exact[i];
    }
    weights.take(exact);
  }
};
