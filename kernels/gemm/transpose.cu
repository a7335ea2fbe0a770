// Repacks A, B or both as K-major, which is the only order that wgmma reads fp8 and tf32 in from shared memory.
//
// A tile passes through shared memory, so both the reads and the writes are whole lines, 16 bytes per thread. They may
// reach into the padding at the end of a row. cp.async needs no room in L1, of which the GEMMs around leave little.
//
// SIDE   of the tile
#include "common/gemm.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = Vector<In>::SIZE;
constexpr int ACROSS = SIDE / WIDTH;

// The columns that a thread reads from shared memory at once.
struct alignas(4) Word {
  static constexpr int SIZE = 4 / sizeof(In);
  In at[SIZE];
};

// The first `a_blocks` take A's tiles, and the others B's.
extern "C" __global__ void __launch_bounds__(THREADS)
    transpose(Matrix a, Matrix b, Matrix packed_a, Matrix packed_b, u32 a_blocks) {
  const bool of_a = blockIdx.x < a_blocks;
  const Matrix from = of_a ? a : b;
  const Matrix to = of_a ? packed_a : packed_b;
  const u32 index = of_a ? blockIdx.x : blockIdx.x - a_blocks;
  // Each row's vectors are permuted, which spreads a column over the banks.
  __shared__ __align__(16) Word tile[SIDE][ACROSS][4];
  const u32 across = (from.cols + SIDE - 1) / SIDE;
  const u64 row = index / across * SIDE;
  const u64 col = index % across * SIDE;
  const int x = threadIdx.x % ACROSS;
  await_previous_kernel();
#pragma unroll
  for (int pass = 0; pass < SIDE; pass += THREADS / ACROSS) {
    const int y = pass + threadIdx.x / ACROSS;
    const bool inside = row + y < from.rows && col + x * WIDTH < from.cols;
    copy_async(shared_address(tile[y][x ^ y / WIDTH]), inside ? from.at<In>(row + y, col + x * WIDTH) : from.data,
               inside ? 16 : 0);
  }
  commit_copies();
  await_copies<0>();
  __syncthreads();
#pragma unroll
  for (int pass = 0; pass < SIDE / Word::SIZE; pass += THREADS / ACROSS) {
    const int y = pass + threadIdx.x / ACROSS;
    u32 words[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) load_shared(words[i], shared_address(&tile[x * WIDTH + i][y / 4 ^ x][y % 4]));
#pragma unroll
    for (int j = 0; j < Word::SIZE; ++j) {
      Vector<In> run;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) run.at[i] = reinterpret_cast<const Word&>(words[i]).at[j];
      const u64 target = col + y * Word::SIZE + j;
      if (target < to.rows && row + x * WIDTH < to.cols)
        __stcg(reinterpret_cast<uint4*>(to.at<In>(target, row + x * WIDTH)), Bits<Vector<In>>{run}.four);
    }
  }
}
