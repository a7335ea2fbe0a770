// Rung 2, forward: FlashAttention-2's design, on mma.sync. This is Ampere's top rung.
//
// A block keeps a tile of queries in shared memory and walks the keys from the diagonal back to the first. Each warp
// has 32 queries to itself, so the online softmax needs no barrier, and the weights go from one GEMM to the next in
// registers. V arrives during Q K^T, and the next K during the softmax and P V. Two blocks share an SM, so that one's
// softmax runs under the other's GEMMs.
//
// QUERIES, KEYS   the tile of scores
#include "attention/mma/tile.cuh"
#include "attention/mma/turn.cuh"

static_assert(THREADS == QUERIES && QUERIES % KEYS == 0);
// The weights may grow to 2^8 before their row is rescaled, which then happens rarely. fp16 holds that.
constexpr float SLACK = 8 / EXPONENT;

// The online softmax of a thread's four rows. Row `[i][half]` is `Sums::row(i, 2 * half)`.
struct Softmax {
  // The weights are exp(SCALE (score - offset)).
  float offsets[2][2] = {{MASKED, MASKED}, {MASKED, MASKED}};
  // Of this thread's columns.
  float totals[2][2] = {};

  // Turns scores into weights.
  INLINE void weigh(Sums<KEYS>& scores, Sums<HEAD_DIM>& o) {
    float largest[2][2] = {{MASKED, MASKED}, {MASKED, MASKED}};
    scores.for_each([&](float score, int i, int, int e) { largest[i][e / 2] = fmaxf(largest[i][e / 2], score); });
    bool outgrown = false;
#pragma unroll
    for (int n = 0; n < 4; ++n) outgrown |= largest[n / 2][n % 2] > offsets[n / 2][n % 2] + SLACK;
    if (__any_sync(~0u, outgrown)) rescale(largest, o);
    scores.for_each([&](float& score, int i, int, int e) {
      score = exp2_approx(fmaf(score, EXPONENT, -EXPONENT * offsets[i][e / 2]));
      totals[i][e / 2] += score;
    });
  }

  INLINE void rescale(const float (&largest)[2][2], Sums<HEAD_DIM>& o) {
    float factors[2][2];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      float& offset = offsets[n / 2][n % 2];
      float grown = fmaxf(offset, largest[n / 2][n % 2]);
      for (int lane = 1; lane < 4; lane *= 2) grown = fmaxf(grown, __shfl_xor_sync(~0u, grown, lane));
      totals[n / 2][n % 2] *= factors[n / 2][n % 2] = exp2_approx(EXPONENT * (offset - grown));
      offset = grown;
    }
    o.for_each([&](float& sum, int i, int, int e) { sum *= factors[i][e / 2]; });
  }

  // Divides O by its weights, and stores the log-sum-exp of the warp's first `present` rows.
  INLINE void finish(Sums<HEAD_DIM>& o, float* log_sum_exp, int present) {
    float factors[2][2];
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      float total = totals[n / 2][n % 2];
      for (int lane = 1; lane < 4; lane *= 2) total += __shfl_xor_sync(~0u, total, lane);
      factors[n / 2][n % 2] = __fdividef(1, total);
      const int row = o.row(n / 2, n % 2 * 2);
      if (row < present && threadIdx.x % 4 == 0) log_sum_exp[row] = SCALE * offsets[n / 2][n % 2] + __logf(total);
    }
    o.for_each([&](float& sum, int i, int, int e) { sum *= factors[i][e / 2]; });
  }
};

INLINE Queries queries_of_block(const Operands& p, int section) {
  const int tiles = (p.seq_len + QUERIES - 1) / QUERIES;
  const Turn turn(tiles, p.sequences * p.heads, section);
  return {turn.head / p.heads, turn.head % p.heads, (tiles - 1 - turn.place) * QUERIES};
}

INLINE void store(const Operands& p, Queries queries, Softmax& softmax, Sums<HEAD_DIM>& o, Tile staging) {
  const auto [sequence, head, first] = queries;
  const int own = threadIdx.x / 32 * 32;
  softmax.finish(o, p.of_query(p.log_sum_exp, sequence, first + own, head), p.seq_len - first - own);
  staging.below(own).write(o);
  __syncthreads();
  staging.store<QUERIES>(p.at(p.o, sequence, first, head), p.o.pitch, p.seq_len - first);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) attention_mma_forward(const Operands p, int section) {
  extern __shared__ __align__(128) u8 shared[];
  const Tile q{shared_address(shared)};
  const Tile k = q.below(QUERIES);
  const Tile v = k.below(KEYS);
  const auto [sequence, head, first] = queries_of_block(p, section);
  const int own = __shfl_sync(~0u, threadIdx.x, 0);
  // Rows and columns, where pointers would take more registers than there are.
  const u32 start = sequence * p.seq_len;
  const u32 col = head / p.group() * HEAD_DIM;
  const auto fetch = [&](Tile tile, const Matrix& tensor, int key) {
    const u64 offset = u64(start + key) * u32(tensor.pitch) + col;
    tile.fill<KEYS>(static_cast<In*>(tensor.data) + offset, tensor.pitch, p.seq_len - key);
    commit_copies();
  };
  int key = (min(first + QUERIES, p.seq_len) - 1) / KEYS * KEYS;
  await_previous_kernel();
  q.fill<QUERIES>(p.at(p.q, sequence, first, head), p.q.pitch, p.seq_len - first);
  fetch(k, p.k, key);

  Sums<HEAD_DIM> o;
  Softmax softmax;
#pragma unroll 1
  for (; key >= 0; key -= KEYS) {
    // The warp's first query sees the tile's keys up to this one.
    const int diagonal = first + own - key;
    await_copies<0>();
    __syncthreads();
    fetch(v, p.v, key);
    Sums<KEYS> scores;
    if (diagonal >= 0) add_dots(scores, q.below(own), k);
    await_copies<0>();
    __syncthreads();
    if (key > 0) fetch(k, p.k, key - KEYS);
    if (diagonal < 0) continue;
    if (diagonal < KEYS) {
      scores.for_each([&](float& score, int i, int j, int e) {
        if (scores.col(j, e) - scores.row(i, e) > diagonal) score = MASKED;
      });
    }
    softmax.weigh(scores, o);
#pragma unroll
    for (int slice = 0; slice < KEYS / 16; ++slice) {
      u32 weights[2][4];
      scores.round(weights[0], 0, slice);
      scores.round(weights[1], 1, slice);
      add_weighted(o, weights, v, slice);
    }
  }

  // Finding the queries again spares the loop their registers.
  store(p, queries_of_block(p, section), softmax, o, q);
}
