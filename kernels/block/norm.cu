// RMSNorm and LayerNorm, forward and backward, each in one pass over memory. A block takes a whole row.
//
// The residual connection is fused into both passes, and the gradients of the gain and the bias into the backward one.
//
// DTYPE           the type of the rows and of the parameters
// HIDDEN          the length of a row
// THREADS         threads in a block
// CENTRED         LayerNorm: the row's mean is subtracted, and there is a bias
// FINDS_MAXIMUM   the result will be cast to fp8, so `maximum` is raised to its largest magnitude
#include "fp8/maximum.cuh"

using Type = Element<DTYPE>;
using Sum = Type::Sum;

constexpr int SIZE = Vector<Type::Stored>::SIZE;
constexpr int VECTORS = (HIDDEN + THREADS * SIZE - 1) / (THREADS * SIZE);
// The elements of a row that one thread has.
constexpr int OWN = VECTORS * SIZE;

INLINE int column(int own) { return (own / SIZE * THREADS + threadIdx.x) * SIZE + own % SIZE; }
INLINE bool inside(int own) { return HIDDEN == THREADS * OWN || column(own) < HIDDEN; }

// A thread's part of a row, which is zero past the row's end. Rows are padded to whole vectors.
// It is kept as words, since the compiler would give each 16-bit element a register of its own.
struct Row {
  u32 words[4 * VECTORS] = {};

  INLINE void load(const Matrix& from, u64 row) {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      if (!inside(vector * SIZE)) continue;
      const uint4 four = *reinterpret_cast<const uint4*>(from.at<Type::Stored>(row, column(vector * SIZE)));
      u32* to = &words[4 * vector];
      to[0] = four.x;
      to[1] = four.y;
      to[2] = four.z;
      to[3] = four.w;
    }
  }

  INLINE void store(const Matrix& to, u64 row) const {
#pragma unroll
    for (int vector = 0; vector < VECTORS; ++vector) {
      if (!inside(vector * SIZE)) continue;
      const u32* from = &words[4 * vector];
      *reinterpret_cast<uint4*>(to.at<Type::Stored>(row, column(vector * SIZE))) = {from[0], from[1], from[2], from[3]};
    }
  }

  INLINE Sum operator[](int own) const {
    if (HIDDEN % SIZE != 0 && !inside(own)) return 0;
#if DTYPE == FP64
    return __hiloint2double(words[2 * own + 1], words[2 * own]);
#elif DTYPE == BF16
    return __uint_as_float(own % 2 ? words[own / 2] & 0xffff0000 : words[own / 2] << 16);
#elif DTYPE == FP16
    return Type::widen(words[own / 2] >> own % 2 * 16);
#else
    return __uint_as_float(words[own]);
#endif
  }

  INLINE void include_in(Maximum& largest) const {
#pragma unroll
    for (int word = 0; word < 4 * VECTORS; ++word) largest.include(words[word]);
  }

  // Sets each element to `value(own)`.
  template <class Value>
  INLINE void assign(Value value) {
#pragma unroll
    for (int own = 0; own < OWN; own += 2) {
      const Sum pair[2] = {value(own), value(own + 1)};
#if DTYPE == BF16 || DTYPE == FP16
      words[own / 2] = Type::pack(pair[0], pair[1]);
#else
      memcpy(&words[own * 4 / SIZE], pair, sizeof(pair));
#endif
    }
  }
};

// Turns each thread's sums into the means over the row, on all threads.
template <int COUNT>
INLINE void take_means(Sum (&sums)[COUNT]) {
  __shared__ Sum of_warp[COUNT][32];
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    sums[i] = warp_sum(sums[i]);
    if (lane == 0) of_warp[i][threadIdx.x / 32] = sums[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < COUNT; ++i) sums[i] = warp_sum(lane < THREADS / 32 ? of_warp[i][lane] : 0) * Sum(1.0 / HIDDEN);
  __syncthreads();
}

// What the norm subtracts from a row.
struct Centre {
  Sum mean[1] = {};

  INLINE Centre(const Row& x) {
    if constexpr (CENTRED) {
#pragma unroll
      for (int own = 0; own < OWN; ++own) mean[0] += x[own];
      take_means(mean);
    }
  }

  INLINE Sum from(const Row& x, int own) const { return !CENTRED || inside(own) ? x[own] - mean[0] : 0; }
};

// One block per row. `branch`, `sum` and `saved` have no data where there is no residual, or no second copy.
extern "C" __global__ void __launch_bounds__(THREADS)
    norm_forward(Matrix input, Matrix branch, Matrix sum, Matrix gain, Matrix bias, Matrix output, Matrix saved,
                 double epsilon, u32* maximum) {
  await_previous_kernel();
  Row x, gains, biases;
  x.load(input, blockIdx.x);
  if (branch.data) {
    Row added;
    added.load(branch, blockIdx.x);
    x.assign([&](int own) { return x[own] + added[own]; });
    x.store(sum, blockIdx.x);
  }
  gains.load(gain, 0);
  if constexpr (CENTRED) biases.load(bias, 0);

  const Centre centre(x);
  Sum variance[1] = {};
#pragma unroll
  for (int own = 0; own < OWN; ++own) variance[0] += centre.from(x, own) * centre.from(x, own);
  take_means(variance);
  const Sum scale = rsqrt(variance[0] + Sum(epsilon));
  x.assign([&](int own) { return centre.from(x, own) * scale * gains[own] + biases[own]; });
  x.store(output, blockIdx.x);
  if (saved.data) x.store(saved, blockIdx.x);
  if constexpr (FINDS_MAXIMUM) {
    Maximum largest;
    x.include_in(largest);
    largest.raise_from_block(maximum);
  }
}

// Writes a block's sums for its columns to one row of `partials`.
INLINE void store_partial(const Sum (&sums)[OWN], const Matrix& partials, u64 row) {
  constexpr int AT_ONCE = Vector<Sum>::SIZE;
#pragma unroll
  for (int own = 0; own < OWN; own += AT_ONCE) {
    Vector<Sum> run;
    for (int i = 0; i < AT_ONCE; ++i) run.at[i] = sums[own + i];
    if (inside(own)) *reinterpret_cast<Vector<Sum>*>(partials.at<Sum>(row, column(own))) = run;
  }
}

// Resident blocks walk down the rows. `partials` gets a row per block for the gain, and then one per block for the
// bias.
extern "C" __global__ void __launch_bounds__(THREADS)
    norm_backward(Matrix input, Matrix gain, Matrix d_output, Matrix d_residual, Matrix d_input, Matrix partials,
                  double epsilon, u32* maximum) {
  await_previous_kernel(false);
  Sum d_gain[OWN] = {};
  Sum d_bias[OWN] = {};
  Maximum largest;
#pragma unroll 1
  for (u32 row = blockIdx.x; row < input.rows; row += gridDim.x) {
    Row x, dy, dx, gains;
    x.load(input, row);
    dy.load(d_output, row);
    dx.load(d_residual, row);
    gains.load(gain, 0);

    const Centre centre(x);
    enum { SQUARE, CROSS, PLAIN };
    Sum means[CENTRED ? 3 : 2] = {};
#pragma unroll
    for (int own = 0; own < OWN; ++own) {
      const Sum centred = centre.from(x, own);
      const Sum d_unit = dy[own] * gains[own];
      means[SQUARE] += centred * centred;
      means[CROSS] += d_unit * centred;
      if constexpr (CENTRED) means[PLAIN * CENTRED] += d_unit;
    }
    take_means(means);

    const Sum scale = rsqrt(means[SQUARE] + Sum(epsilon));
    const Sum slope = means[CROSS] * scale;
    const Sum offset = CENTRED ? means[PLAIN * CENTRED] : 0;
    // These come from L1. Kept from the first pass, their widened values would take twice the registers.
    x.load(input, row);
    dy.load(d_output, row);
    gains.load(gain, 0);
    dx.assign([&](int own) {
      const Sum unit = centre.from(x, own) * scale;
      d_gain[own] += dy[own] * unit;
      if constexpr (CENTRED) d_bias[own] += dy[own];
      // Past the row's end, LayerNorm's offset would count toward the maximum.
      if (FINDS_MAXIMUM && !inside(own)) return Sum(0);
      return dx[own] + scale * (dy[own] * gains[own] - offset - unit * slope);
    });
    dx.store(d_input, row);
    if constexpr (FINDS_MAXIMUM) dx.include_in(largest);
  }
  if constexpr (FINDS_MAXIMUM) largest.raise_from_block(maximum);
  store_partial(d_gain, partials, blockIdx.x);
  if constexpr (CENTRED) store_partial(d_bias, partials, gridDim.x + blockIdx.x);
}

// Sums the rows of `partials` into the one column of `gradient`. A block of 32 warps takes 32 columns.
extern "C" __global__ void __launch_bounds__(1024) sum_partials(Matrix partials, Matrix gradient, u32 accumulates) {
  __shared__ Sum of_warp[32][33];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int first = blockIdx.x * 32;
  await_previous_kernel();
  Sum sum = 0;
  if (first + lane < HIDDEN) {
#pragma unroll 8
    for (u32 row = warp; row < partials.rows; row += 32) sum += *partials.at<Sum>(row, first + lane);
  }
  of_warp[warp][lane] = sum;
  __syncthreads();
  sum = warp_sum(of_warp[lane][warp]);
  if (lane == 0 && first + warp < HIDDEN) {
    Sum& total = *gradient.at<Sum>(first + warp, 0);
    total = accumulates ? total + sum : sum;
  }
}
