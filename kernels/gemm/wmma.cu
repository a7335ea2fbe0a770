// Rung 4: tensor cores, through the warp-level wmma instructions.
//
// One instruction multiplies two 16 x 16 fragments of 16-bit elements into fp32, which is many times
// the scalar units' rate. The fragments' layout is opaque, so the instruction loads them from padded
// shared memory itself, and the results go back through shared memory to find their places.
//
// WARPS_M, WARPS_N   the grid of warps
#include "common/fetch.cuh"

constexpr int SIDE = 16;
constexpr int DOWN = BM / WARPS_M / SIDE;
constexpr int ACROSS = BN / WARPS_N / SIDE;

#define FOUR(kind, x, i) kind(x[i]), kind(x[i + 1]), kind(x[i + 2]), kind(x[i + 3])
#define EIGHT(kind, x) FOUR(kind, x, 0), FOUR(kind, x, 4)
#define ORDER_A_1 "row"
#define ORDER_A_0 "col"
#define ORDER_B_1 "col"
#define ORDER_B_0 "row"
#define ORDER_A JOIN(ORDER_A_, A_K_MAJOR)
#define ORDER_B JOIN(ORDER_B_, B_K_MAJOR)
#define MULTIPLY "wmma.mma.sync.aligned." ORDER_A "." ORDER_B ".m16n16k16"
#define SUMS "{%0,%1,%2,%3,%4,%5,%6,%7}"

#if DTYPE == BF16
using Fragment = u32[4];
#define LOAD(operand, order, to, from, pitch)                                                                \
  asm volatile("wmma.load." operand ".sync.aligned." order ".m16n16k16.shared.bf16 {%0,%1,%2,%3}, [%4], %5;" \
               : FOUR("=r", to, 0)                                                                           \
               : "r"(shared_address(from)), "r"(pitch)                                                       \
               : "memory")
INLINE void multiply(float (&sums)[8], const Fragment& a, const Fragment& b) {
  asm(MULTIPLY ".f32.bf16.bf16.f32 " SUMS ", {%8,%9,%10,%11}, {%12,%13,%14,%15}, " SUMS ";"
      : EIGHT("+f", sums)
      : FOUR("r", a, 0), FOUR("r", b, 0));
}
#else
using Fragment = u32[8];
#define LOAD(operand, order, to, from, pitch)                                                          \
  asm volatile("wmma.load." operand ".sync.aligned." order ".m16n16k16.shared.f16 " SUMS ", [%8], %9;" \
               : EIGHT("=r", to)                                                                       \
               : "r"(shared_address(from)), "r"(pitch)                                                 \
               : "memory")
INLINE void multiply(float (&sums)[8], const Fragment& a, const Fragment& b) {
  asm(MULTIPLY ".f32.f32 " SUMS ", {%8,%9,%10,%11,%12,%13,%14,%15}, {%16,%17,%18,%19,%20,%21,%22,%23}, " SUMS ";"
      : EIGHT("+f", sums)
      : EIGHT("r", a), EIGHT("r", b));
}
#endif

// One step of an operand, in the order that it is stored in. 16 bytes of padding per row avoid bank conflicts.
template <bool K_MAJOR, int LENGTH>
struct Panel {
  static constexpr int PITCH = (K_MAJOR ? BK : LENGTH) + 8;
  In rows[K_MAJOR ? LENGTH : BK][PITCH];

  INLINE const In* at(int side, int term) const { return K_MAJOR ? &rows[side][term] : &rows[term][side]; }

  INLINE void stash(const Fetcher<K_MAJOR, LENGTH>& from) {
#pragma unroll
    for (int i = 0; i < from.COUNT; ++i) *reinterpret_cast<Vector<In>*>(&rows[from.row(i)][from.col(i)]) = from.held[i];
  }
};

INLINE void compute(const Operands& p, const Block& block) {
  __shared__ __align__(32) Panel<A_K_MAJOR, BM> panel_a;
  __shared__ __align__(32) Panel<B_K_MAJOR, BN> panel_b;
  __shared__ __align__(32) float finished[THREADS / 32][SIDE * SIDE];
  const int warp = threadIdx.x / 32;
  const int lane = threadIdx.x % 32;
  const int down = warp / WARPS_N * DOWN * SIDE;
  const int across = warp % WARPS_N * ACROSS * SIDE;

  Fetcher<A_K_MAJOR, BM> next_a(p.a, block.row, block);
  Fetcher<B_K_MAJOR, BN> next_b(p.b, block.col, block);
  float sums[DOWN * ACROSS][8] = {};
  for (int left = block.steps; left > 0; --left) {
    panel_a.stash(next_a);
    panel_b.stash(next_b);
    __syncthreads();
    if (left > 1) {
      next_a.fetch();
      next_b.fetch();
    }
#pragma unroll
    for (int term = 0; term < BK; term += SIDE) {
      Fragment a[DOWN], b;
#pragma unroll
      for (int i = 0; i < DOWN; ++i) LOAD("a", ORDER_A, a[i], panel_a.at(down + i * SIDE, term), panel_a.PITCH);
#pragma unroll
      for (int j = 0; j < ACROSS; ++j) {
        LOAD("b", ORDER_B, b, panel_b.at(across + j * SIDE, term), panel_b.PITCH);
#pragma unroll
        for (int i = 0; i < DOWN; ++i) multiply(sums[i * ACROSS + j], a[i], b);
      }
    }
    __syncthreads();
  }

  if (!block.complete(p, sums)) return;
#pragma unroll
  for (int fragment = 0; fragment < DOWN * ACROSS; ++fragment) {
    const int i = fragment / ACROSS;
    const int j = fragment % ACROSS;
    asm volatile("wmma.store.d.sync.aligned.row.m16n16k16.shared.f32 [%8], " SUMS ", 16;"
                 :
                 : EIGHT("f", sums[fragment]), "r"(shared_address(finished[warp]))
                 : "memory");
    __syncwarp();
    for (int first = 4 * lane; first < SIDE * SIDE; first += 4 * 32) {
      block.store<4>(p, down + i * SIDE + first / SIDE, across + j * SIDE + first % SIDE, &finished[warp][first]);
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT) gemm_wmma(const Operands p) {
  Block block(p);
  await_previous_kernel();
  do compute(p, block);
  while (block.advance(p));
}
