// Attention in fp64 on the scalar units, on matrices of any types. It shares no code with the kernels that it checks.
//
// A block owns 64 rows of one head of an output. For each 64 tokens on the other side of the mask, it computes the dot
// products of all pairs, turns them into weights, and adds up the other side's rows with those weights.
#include "check/values.cuh"

constexpr int SIDE = 64;
constexpr int DEPTH = 8;
constexpr int ACROSS = 16;
constexpr int THREADS = ACROSS * ACROSS;
constexpr int WIDEST = 128;
// A thread has rows y, y + ACROSS and so on, and columns x, x + ACROSS and so on.
constexpr int EACH = SIDE / ACROSS;
using Pairs = double[EACH][EACH];
using Sums = double[EACH][WIDEST / ACROSS];

struct Shape {
  int seq_len, heads, kv_heads, head_dim;

  INLINE int group() const { return heads / kv_heads; }
  INLINE double scale() const { return 1 / sqrt(double(head_dim)); }
};

// The tokens from `first` on of one head of one sequence.
struct Tokens {
  Shape shape;
  int sequence, head, first;

  // The block's own tokens, in a tensor of so many heads.
  static INLINE Tokens of_block(const Shape& shape, int heads) {
    const int tiles = (shape.seq_len + SIDE - 1) / SIDE;
    const int index = blockIdx.x;
    return {shape, index / tiles / heads, index / tiles % heads, index % tiles * SIDE};
  }

  INLINE bool has(int row, int col = 0) const { return first + row < shape.seq_len && col < shape.head_dim; }
  INLINE u64 token(int row) const { return u64(sequence) * shape.seq_len + first + row; }

  INLINE double load(const Values& tensor, int row, int col) const {
    return has(row, col) ? tensor.load(token(row), head * shape.head_dim + col) : 0.0;
  }

  INLINE void store(const Values& tensor, const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < EACH * WIDEST / ACROSS; ++i) {
      const int row = threadIdx.x / ACROSS + i % EACH * ACROSS;
      const int col = threadIdx.x % ACROSS + i / EACH * ACROSS;
      if (has(row, col)) tensor.store(token(row), head * shape.head_dim + col, sums[i % EACH][i / EACH]);
    }
  }

  // For matrices with a row for each head of each sequence, and a column for each query.
  INLINE double load_of_query(const Values& matrix, int row) const {
    return has(row) ? matrix.load(sequence * shape.heads + head, first + row) : 0.0;
  }

  INLINE void store_of_query(const Values& matrix, int row, double value) const {
    if (has(row) && threadIdx.x % ACROSS == 0) matrix.store(sequence * shape.heads + head, first + row, value);
  }
};

__shared__ double panel[DEPTH][WIDEST + 1], weights[SIDE][SIDE + 1];

// The dot product of each own token's row of `a` with each other token's row of `b`.
INLINE void dot_pairs(Pairs& dots, const Tokens& own, const Values& a, const Tokens& other, const Values& b) {
  const int y = threadIdx.x / ACROSS;
  const int x = threadIdx.x % ACROSS;
  for (int i = 0; i < EACH * EACH; ++i) dots[i / EACH][i % EACH] = 0;
  for (int col = 0; col < own.shape.head_dim; col += DEPTH) {
    __syncthreads();
    for (int i = threadIdx.x; i < SIDE * DEPTH; i += THREADS) {
      panel[i % DEPTH][i / DEPTH] = own.load(a, i / DEPTH, col + i % DEPTH);
      panel[i % DEPTH][SIDE + i / DEPTH] = other.load(b, i / DEPTH, col + i % DEPTH);
    }
    __syncthreads();
#pragma unroll
    for (int term = 0; term < DEPTH; ++term) {
      for (int i = 0; i < EACH; ++i) {
        for (int j = 0; j < EACH; ++j) dots[i][j] += panel[term][y + i * ACROSS] * panel[term][SIDE + x + j * ACROSS];
      }
    }
  }
}

// Calls `visit(i, j, own row, other row)` for each of the thread's pairs.
template <class Visit>
INLINE void for_each_pair(Visit visit) {
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
#pragma unroll
    for (int j = 0; j < EACH; ++j) visit(i, j, threadIdx.x / ACROSS + i * ACROSS, threadIdx.x % ACROSS + j * ACROSS);
  }
}

// Adds the other tokens' rows of `tensor` to the own tokens' sums, each times its pair's factor.
INLINE void add_weighted(Sums& sums, const Pairs& factors, const Tokens& other, const Values& tensor) {
  const int y = threadIdx.x / ACROSS;
  const int x = threadIdx.x % ACROSS;
  __syncthreads();
  for_each_pair([&](int i, int j, int row, int col) { weights[row][col] = factors[i][j]; });
  for (int row = 0; row < SIDE; row += DEPTH) {
    __syncthreads();
    for (int i = threadIdx.x; i < DEPTH * WIDEST; i += THREADS)
      panel[i / WIDEST][i % WIDEST] = other.load(tensor, row + i / WIDEST, i % WIDEST);
    __syncthreads();
#pragma unroll
    for (int term = 0; term < DEPTH; ++term) {
      for (int i = 0; i < EACH; ++i) {
        for (int j = 0; j < WIDEST / ACROSS; ++j)
          sums[i][j] += weights[y + i * ACROSS][row + term] * panel[term][x + j * ACROSS];
      }
    }
  }
}

// Combines the values of the threads that share a row.
template <class Combine>
INLINE double across_row(double value, Combine combine) {
  for (int offset = 1; offset < ACROSS; offset *= 2) value = combine(value, __shfl_xor_sync(~0u, value, offset));
  return value;
}

INLINE double row_sum(double value) {
  return across_row(value, [](double a, double b) { return a + b; });
}

// Two sweeps over the keys: one for each row's largest score, and one for the weights.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    reference_forward(Shape shape, Values q, Values k, Values v, Values o, Values log_sum_exp) {
  const Tokens queries = Tokens::of_block(shape, shape.heads);
  Tokens keys = {shape, queries.sequence, queries.head / shape.group()};
  const auto sees = [&](int query, int key) { return keys.first + key <= queries.first + query; };
  const double scale = shape.scale();
  Pairs dots;
  double largest[EACH];
  double totals[EACH] = {};
  for (double& most : largest) most = -1e300;
  for (keys.first = 0; keys.first <= queries.first; keys.first += SIDE) {
    dot_pairs(dots, queries, q, keys, k);
    for_each_pair([&](int i, int j, int query, int key) {
      if (sees(query, key)) largest[i] = fmax(largest[i], scale * dots[i][j]);
    });
  }
  for (double& most : largest) most = across_row(most, [](double a, double b) { return fmax(a, b); });

  Sums sums = {};
  for (keys.first = 0; keys.first <= queries.first; keys.first += SIDE) {
    dot_pairs(dots, queries, q, keys, k);
    for_each_pair([&](int i, int j, int query, int key) {
      totals[i] += dots[i][j] = sees(query, key) ? exp(scale * dots[i][j] - largest[i]) : 0.0;
    });
    add_weighted(sums, dots, keys, v);
  }
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const double total = row_sum(totals[i]);
    const double share = 1 / total;
    for (double& sum : sums[i]) sum *= share;
    queries.store_of_query(log_sum_exp, threadIdx.x / ACROSS + i * ACROSS, largest[i] + log(total));
  }
  queries.store(o, sums);
}

// Also writes each query's dO . O to `deltas`, for the kernel below.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    reference_dq(Shape shape, Values q, Values k, Values v, Values o, Values log_sum_exp, Values d_o, Values deltas,
                 Values dq) {
  const Tokens queries = Tokens::of_block(shape, shape.heads);
  Tokens keys = {shape, queries.sequence, queries.head / shape.group()};
  const double scale = shape.scale();
  double delta[EACH] = {};
  double offset[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const int row = threadIdx.x / ACROSS + i * ACROSS;
#pragma unroll 1
    for (int col = threadIdx.x % ACROSS; col < shape.head_dim; col += ACROSS)
      delta[i] += queries.load(d_o, row, col) * queries.load(o, row, col);
    delta[i] = row_sum(delta[i]);
    offset[i] = queries.load_of_query(log_sum_exp, row);
    queries.store_of_query(deltas, row, delta[i]);
  }
  Sums sums = {};
  for (keys.first = 0; keys.first <= queries.first; keys.first += SIDE) {
    Pairs dots, ds;
    dot_pairs(dots, queries, q, keys, k);
    dot_pairs(ds, queries, d_o, keys, v);
    for_each_pair([&](int i, int j, int query, int key) {
      const bool sees = keys.first + key <= queries.first + query;
      ds[i][j] = sees ? exp(scale * dots[i][j] - offset[i]) * (ds[i][j] - delta[i]) * scale : 0.0;
    });
    add_weighted(sums, ds, keys, k);
  }
  queries.store(dq, sums);
}

// Writes dK to `target`, or dV.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    reference_dk_or_dv(Shape shape, Values q, Values k, Values v, Values o, Values log_sum_exp, Values d_o,
                       Values deltas, Values target, u32 is_dk) {
  const Tokens keys = Tokens::of_block(shape, shape.kv_heads);
  Tokens queries = {shape, keys.sequence};
  const double scale = shape.scale();
  Sums sums = {};
  for (queries.head = keys.head * shape.group(); queries.head < (keys.head + 1) * shape.group(); ++queries.head) {
    for (queries.first = keys.first; queries.first < shape.seq_len; queries.first += SIDE) {
      Pairs factors, dp;
      dot_pairs(factors, keys, k, queries, q);
      for_each_pair([&](int i, int j, int key, int query) {
        const bool sees = keys.first + key <= queries.first + query && queries.has(query);
        factors[i][j] = sees ? exp(scale * factors[i][j] - queries.load_of_query(log_sum_exp, query)) : 0.0;
      });
      if (is_dk) {
        dot_pairs(dp, keys, v, queries, d_o);
        for_each_pair([&](int i, int j, int, int query) {
          factors[i][j] *= (dp[i][j] - queries.load_of_query(deltas, query)) * scale;
        });
      }
      add_weighted(sums, factors, queries, is_dk ? q : d_o);
    }
  }
  keys.store(target, sums);
}
