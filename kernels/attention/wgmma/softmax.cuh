// Online softmax over a thread's two rows, in powers of two.
//
// The weights of a row need only share a reference that keeps them in range, not the row's true maximum. So the
// reference moves only when a score passes it by far, and most tiles need no shuffles and no rescaling of the output.
#pragma once
#include "attention/wgmma/fragment.cuh"

constexpr int BLOCK = 128;  // queries in a task, and keys in a step
using Scores = Sums<BLOCK>;

struct Softmax {
  static constexpr float TO_LOG2 = SCALE * LOG2_E;
  static constexpr float HEADROOM = 8;  // weights stay under 2^8, far inside fp16's range

  float reference[2];
  float total[2];   // of this thread's weights, a quarter of the row's
  float shrink[2];  // what the output so far must be multiplied by, if `moved`
  bool moved;

  // Turns the scores on the diagonal into a row's first weights. The warp's rows start at `row` of the tile.
  INLINE void start(Scores& scores, int row) {
    const int last = row + row_of(0) - col_of(0);
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i)
      if (right_of_first(i) > last) scores[i] = minus_infinity();
#pragma unroll
    for (int half = 0; half < 2; ++half) reference[half] = row_max(highest(scores, half)), total[half] = 0;
    weigh(scores);
  }

  // Turns a further tile's scores into weights.
  INLINE void extend(Scores& scores) {
    const float high[2] = {highest(scores, 0), highest(scores, 1)};
    moved = __any_sync(~0u, fmaxf(high[0] - reference[0], high[1] - reference[1]) > HEADROOM);
    if (moved) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float raised = fmaxf(reference[half], row_max(high[half]));
        shrink[half] = exp2_approx(reference[half] - raised);
        total[half] *= shrink[half];
        reference[half] = raised;
      }
    }
    weigh(scores);
  }

  // Brings the output of the tiles before the last to the last one's reference.
  INLINE void rescale(Sums<HEAD_DIM>& output) const {
    if (!moved) return;
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 2; ++i) output[i] *= shrink[half_of(i)];
  }

  INLINE float row_total(int half) const {
    const float pair = total[half] + __shfl_xor_sync(~0u, total[half], 1);
    return pair + __shfl_xor_sync(~0u, pair, 2);
  }

 private:
  // The thread's highest scaled score in one of its rows.
  static INLINE float highest(const Scores& scores, int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
#pragma unroll
    for (int i = 4 + 2 * half; i < BLOCK / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
    return fmaxf(even, odd) * TO_LOG2;
  }

  static INLINE float row_max(float own) {
    const float pair = fmaxf(own, __shfl_xor_sync(~0u, own, 1));
    return fmaxf(pair, __shfl_xor_sync(~0u, pair, 2));
  }

  INLINE void weigh(Scores& scores) {
#pragma unroll
    for (int i = 0; i < BLOCK / 2; ++i) {
      scores[i] = exp2_approx(fmaf(scores[i], TO_LOG2, -reference[half_of(i)]));
      total[half_of(i)] += scores[i];
    }
  }
};
