// Rung 2, backward: FlashAttention-2's design, on mma.sync.
//
// A block keeps a tile of keys in shared memory, with their dK and dV in registers, and walks the queries that see
// them. Each step adds its share of dQ to an fp32 sum in global memory.
//
// Loads from shared memory limit the speed, and a warp that has more keys needs fewer of them per FLOP. So two warps
// share 32 keys, and each holds one of their gradients. The dV warp computes P^T = exp(K Q^T - L) and adds P^T dO. The
// dK warp computes V dO^T - D, multiplies it by its partner's P^T to get dS^T, and adds dS^T Q. Both are transposed so
// that they go from one GEMM to the next in registers. All warps multiply dS by K one step later, the dK warps first
// and the dV warps last, so that one's exponentials run under the other's GEMMs.
//
// QUERIES, KEYS   the tile of scores
#include "attention/mma/scratch.cuh"

static_assert(THREADS == 2 * KEYS && KEYS % QUERIES == 0);

// P^T, and later dS^T in its place, as fragments of A. Each has four 8x8 matrices of 128 bytes, as ldmatrix reads them.
struct Exchange {
  static constexpr u32 BYTES = KEYS * QUERIES * sizeof(In);
  u32 address;

  // From a key and a query on, which are multiples of 16.
  INLINE Exchange from(int key, int query) const { return {address + (key * QUERIES + query * 16) * 2}; }

  INLINE void write(const u32 (&a)[4]) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) write_shared(address + word * 128 + threadIdx.x % 32 * 4, a[word]);
  }

  INLINE void read(u32 (&a)[4]) const { load_matrices<false>(a, address + threadIdx.x % 32 * 16); }

  // With the queries as rows, so the second and third matrices trade places.
  INLINE void read_transposed(u32 (&a)[4]) const {
    const u32 matrix = threadIdx.x / 8 % 2 * 2 + threadIdx.x / 16 % 2;
    load_matrices<true>(a, address + matrix * 128 + threadIdx.x % 8 * 16);
  }
};

// One step's part of shared memory. There are two, used in turn.
struct Stage {
  static constexpr u32 BYTES = 2 * QUERIES * ROW_BYTES + Exchange::BYTES + sizeof(QueryTile::starts);
  u32 address;

  INLINE Tile q() const { return {address}; }
  INLINE Tile d_o() const { return q().below(QUERIES); }
  INLINE Exchange exchange() const { return {d_o().below(QUERIES).address}; }
  INLINE u32 starts() const { return exchange().address + Exchange::BYTES; }

  INLINE void fill(const Operands& p, Queries queries, const QueryTile& tile) const {
    const auto [sequence, head, first] = queries;
    q().fill<QUERIES>(p.at(p.q, sequence, first, head), p.q.pitch, p.seq_len - first);
    d_o().fill<QUERIES>(p.at(p.d_o, sequence, first, head), p.d_o.pitch, p.seq_len - first);
    if (threadIdx.x < QUERIES / 2) copy_async(starts() + 16 * threadIdx.x, tile.starts[0] + 4 * threadIdx.x, 16);
    commit_copies();
  }
};

using Weights = u32[QUERIES / 16][2][4];

// The dV warp's part between its GEMMs. Its first key is seen from the tile's query `diagonal` on.
INLINE void find_probabilities(Weights& weights, Sums<QUERIES>& scores, Exchange exchange, int diagonal) {
  if (diagonal > -32) {
    scores.for_each([&](float& score, int i, int j, int e) {
      if (scores.col(j, e) - scores.row(i, e) < diagonal) score = MASKED;
    });
  }
  scores.for_each([](float& score, int, int, int) { score = exp2_approx(EXPONENT * score); });
#pragma unroll
  for (int n = 0; n < QUERIES / 8; ++n) {
    const int slice = n / 2;
    const int i = n % 2;
    scores.round(weights[slice][i], i, slice);
    exchange.from(16 * i, 16 * slice).write(weights[slice][i]);
  }
}

// The dK warp's part between its GEMMs.
INLINE void find_score_gradients(Weights& weights, Sums<QUERIES>& dp, Exchange exchange) {
#pragma unroll
  for (int n = 0; n < QUERIES / 8; ++n) exchange.from(n % 2 * 16, n / 2 * 16).read(weights[n / 2][n % 2]);
  __syncwarp();
#pragma unroll
  for (int n = 0; n < QUERIES / 8; ++n) {
    const int slice = n / 2;
    const int i = n % 2;
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const u32 probabilities = weights[slice][i][word];
      float* pair = &dp.at[i][2 * slice + word / 2][word % 2 * 2];
      pair[0] *= Input::widen(probabilities);
      pair[1] *= Input::widen(probabilities >> 16);
    }
    dp.round(weights[slice][i], i, slice);
    exchange.from(16 * i, 16 * slice).write(weights[slice][i]);
  }
}

// Adds the warp's part of dS K to a tile's dQ.
INLINE void add_dq(QueryTile& tile, Exchange ds, Tile k) {
  Sums<DQ_COLS> dq;
#pragma unroll
  for (int slice = 0; slice < KEYS / 16; ++slice) {
    u32 weights[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) ds.from(16 * slice, tile.dq_row() + 16 * i).read_transposed(weights[i]);
    add_weighted(dq, weights, k, slice, tile.dq_col());
  }
  tile.add(dq);
}

// The query heads of a group are divided among `splits` blocks. Each writes its dK and dV to one of that many matrices
// stacked in `dk_parts` and `dv_parts`. With one split, those are the gradients themselves.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_mma_backward(const Operands p, QueryTile* scratch, const Matrix dk_parts, const Matrix dv_parts,
                           int splits, int section) {
  extern __shared__ __align__(128) u8 shared[];
  const Tile k{shared_address(shared)};
  const Tile v = k.below(KEYS);
  const int tiles = (p.seq_len + QUERIES - 1) / QUERIES;
  const int per_sequence = p.kv_heads * splits;
  const Turn turn((p.seq_len + KEYS - 1) / KEYS, p.sequences * per_sequence, section);
  const int sequence = turn.head / per_sequence;
  const int kv_head = turn.head % per_sequence / splits;
  const int heads = p.group() / splits;
  const int first_head = turn.head % per_sequence * heads;
  const int first = turn.place * KEYS;
  const int lane_zero = __shfl_sync(~0u, threadIdx.x, 0);
  const int own = lane_zero % KEYS;
  // The barrier at which the warp meets its partner. Barrier 0 is the whole block's.
  const u32 pair = 1 + own / 32;
  const bool holds_dk = lane_zero >= KEYS;

  // The queries that are fetched next, and those that were fetched last.
  int head = first_head;
  int tile = first / QUERIES;
  QueryTile* fetched;
  int fetched_query;
  const auto fetch = [&](Stage stage) {
    fetched = scratch + ((sequence * p.heads + head) * tiles + tile);
    fetched_query = tile * QUERIES;
    stage.fill(p, {sequence, head, fetched_query}, *fetched);
    if (++head == first_head + heads) {
      head = first_head;
      ++tile;
    }
  };
  Stage stage{v.below(KEYS).address};
  Stage other{stage.address + Stage::BYTES};
  await_previous_kernel();
  k.fill<KEYS>(p.at(p.k, sequence, first, kv_head), p.k.pitch, p.seq_len - first);
  v.fill<KEYS>(p.at(p.v, sequence, first, kv_head), p.v.pitch, p.seq_len - first);
  fetch(stage);

  Sums<HEAD_DIM> gradient;
  QueryTile* previous = nullptr;
#pragma unroll 1
  for (int steps = (tiles - first / QUERIES) * heads; steps > 0; --steps) {
    QueryTile* const current = fetched;
    const int diagonal = first + own - fetched_query;
    await_copies<0>();
    __syncthreads();
    if (steps > 1) fetch(other);
    if (holds_dk && previous) add_dq(*previous, other.exchange(), k);

    Sums<QUERIES> scores;
    const float* starts = reinterpret_cast<const float*>(shared + (stage.starts() - k.address)) + holds_dk * QUERIES;
    scores.for_each([&](float& score, int, int j, int e) { score = starts[scores.col(j, e)]; });
    add_dots(scores, (holds_dk ? v : k).below(own), holds_dk ? stage.d_o() : stage.q());
    Weights weights;
    if (holds_dk) {
      named_sync<64>(pair);
      find_score_gradients(weights, scores, stage.exchange().from(own, 0));
    } else {
      find_probabilities(weights, scores, stage.exchange().from(own, 0), diagonal);
      named_arrive<64>(pair);
    }
#pragma unroll
    for (int slice = 0; slice < QUERIES / 16; ++slice)
      add_weighted(gradient, weights[slice], holds_dk ? stage.q() : stage.d_o(), slice);

    if (!holds_dk && previous) add_dq(*previous, other.exchange(), k);
    const Stage used = stage;
    stage = other;
    other = used;
    previous = current;
  }
  __syncthreads();
  add_dq(*previous, other.exchange(), k);

  gradient.for_each([&](float& sum, int, int, int) { sum *= holds_dk ? SCALE : 1; });
  __syncthreads();
  (holds_dk ? k : v).below(own).write(gradient);
  __syncthreads();
  const int stacked = turn.head % splits * p.sequences + sequence;
  k.store<KEYS>(p.at(dk_parts, stacked, first, kv_head), dk_parts.pitch, p.seq_len - first);
  v.store<KEYS>(p.at(dv_parts, stacked, first, kv_head), dv_parts.pitch, p.seq_len - first);
}
