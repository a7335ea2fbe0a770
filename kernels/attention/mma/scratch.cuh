// What the backward pass keeps in global memory for each tile of queries of each head, and the short kernels that run
// before and after its main one.
//
// QUERIES   the queries in a tile
#pragma once
#include "attention/mma/tile.cuh"
#include "attention/mma/turn.cuh"

// A tile of dQ is divided among the warps, in parts of 32 rows.
constexpr int DQ_COLS = QUERIES * HEAD_DIM / THREADS;

struct QueryTile {
  // What each query's scores start from: -log_sum_exp / SCALE for Q K^T, then -dO . O for dO V^T. Zero past the end.
  float starts[2][QUERIES];
  // In the order in which the threads hold it, so that every addition is coalesced.
  float dq[QUERIES * HEAD_DIM];

  static INLINE int dq_row() { return threadIdx.x / 32 / (HEAD_DIM / DQ_COLS) * 32; }
  static INLINE int dq_col() { return threadIdx.x / 32 % (HEAD_DIM / DQ_COLS) * DQ_COLS; }

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
  // Hopper adds four neighbours in one instruction.
  INLINE float* element(int i, int j, int e) { return dq + ((2 * j + i) * THREADS + threadIdx.x) * 4 + e; }

  INLINE void add(Sums<DQ_COLS>& sums) {
    sums.for_each([&](float, int i, int j, int e) {
      const float* four = sums.at[i][j];
      if (e == 0)
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :
                     : "l"(element(i, j, 0)), "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
    });
  }
#else
  INLINE float* element(int i, int j, int e) { return dq + ((2 * j + i) * 4 + e) * THREADS + threadIdx.x; }

  INLINE void add(Sums<DQ_COLS>& sums) {
    sums.for_each([&](float sum, int i, int j, int e) {
      asm volatile("red.global.add.f32 [%0], %1;" : : "l"(element(i, j, e)), "f"(sum));
    });
  }
#endif
};

// The block's queries, in a grid that has a block for each tile in the order of the scratch.
INLINE Queries queries_of_block(const Operands& p) {
  const int tiles = (p.seq_len + QUERIES - 1) / QUERIES;
  const int index = blockIdx.x;
  return {index / tiles / p.heads, index / tiles % p.heads, index % tiles * QUERIES};
}

// Fills in `starts`, and zeroes dQ.
extern "C" __global__ void __launch_bounds__(THREADS) attention_mma_begin(const Operands p, QueryTile* scratch) {
  const auto [sequence, head, first] = queries_of_block(p);
  QueryTile& tile = scratch[blockIdx.x];
  await_previous_kernel();
#pragma unroll
  for (int down = 0; down < QUERIES; down += THREADS / UNITS) {
    const int row = down + threadIdx.x / UNITS;
    const int col = threadIdx.x % UNITS * Vector<In>::SIZE;
    float delta = 0;
    float log_sum_exp = 0;
    if (first + row < p.seq_len) {
      const auto o = load_read_only(p.at(p.o, sequence, first + row, head) + col);
      const auto d_o = load_read_only(p.at(p.d_o, sequence, first + row, head) + col);
      for (int i = 0; i < Vector<In>::SIZE; ++i) delta += Input::widen(o.at[i]) * Input::widen(d_o.at[i]);
      log_sum_exp = *p.of_query(p.log_sum_exp, sequence, first + row, head);
    }
    for (int lane = 1; lane < UNITS; lane *= 2) delta += __shfl_xor_sync(~0u, delta, lane);
    if (col == 0) {
      tile.starts[0][row] = log_sum_exp * (-1 / SCALE);
      tile.starts[1][row] = -delta;
    }
  }
#pragma unroll
  for (int i = 0; i < DQ_COLS / 4; ++i) reinterpret_cast<float4*>(tile.dq)[i * THREADS + threadIdx.x] = {};
}

// Scales and rounds dQ.
extern "C" __global__ void __launch_bounds__(THREADS) attention_mma_end(const Operands p, QueryTile* scratch) {
  __shared__ __align__(128) u8 shared[QUERIES * ROW_BYTES];
  const auto [sequence, head, first] = queries_of_block(p);
  const Tile staging{shared_address(shared)};
  await_previous_kernel();
  Sums<DQ_COLS> dq;
  dq.for_each([&](float& sum, int i, int j, int e) { sum = SCALE * *scratch[blockIdx.x].element(i, j, e); });
  staging.below(QueryTile::dq_row()).write(dq, QueryTile::dq_col());
  __syncthreads();
  staging.store<QUERIES>(p.at(p.dq, sequence, first, head), p.dq.pitch, p.seq_len - first);
}

// Adds up the `splits` matrices that are stacked in each of the parts, to dK and to dV.
extern "C" __global__ void attention_mma_sum(const Operands p, const Matrix dk_parts, const Matrix dv_parts,
                                             int splits) {
  const u64 index = u64(blockIdx.x) * blockDim.x + threadIdx.x;
  const u64 across = p.dk.cols / Vector<In>::SIZE;
  const u64 row = index / across;
  const u64 col = index % across * Vector<In>::SIZE;
  await_previous_kernel();
  if (row >= p.dk.rows) return;
  const auto add_up = [&](const Matrix& parts, const Matrix& target) {
    float sums[Vector<In>::SIZE] = {};
    for (int split = 0; split < splits; ++split) {
      const auto part = load_once<Vector<In>>(parts.at<In>(split * target.rows + row, col));
      for (int i = 0; i < Vector<In>::SIZE; ++i) sums[i] += Input::widen(part.at[i]);
    }
    Vector<In> rounded;
    for (int i = 0; i < Vector<In>::SIZE; ++i) rounded.at[i] = Input::narrow(sums[i]);
    *reinterpret_cast<Vector<In>*>(target.at<In>(row, col)) = rounded;
  };
  add_up(dk_parts, p.dk);
  add_up(dv_parts, p.dv);
}
