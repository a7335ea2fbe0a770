// From bf16 to a GEMM's fp8 operand: the maximum, then one pass that scales, rounds and writes both layouts.
//
// A block takes a tile of 128 x 128, and a thread 8 x 8 of it. A row's last vector ends in its padding.
//
// DTYPE   the format to cast to
#include "fp8/maximum.cuh"

constexpr int EACH = 8, ACROSS = 16, SIDE = EACH * ACROSS, THREADS = ACROSS * ACROSS;
// Tiles run down a band before they move across, so that the rows of both layouts are written in long runs.
constexpr u32 BAND = 4;
constexpr float LARGEST = DTYPE == E5M2 ? 57344 : 448;
// As in the host's `reference::fp8`.
constexpr float LEAST_MAXIMUM = 1e-12f;

// Where a block's tile starts, and a thread's part of it.
struct Place {
  u32 tile_row, tile_col;
  u32 down = threadIdx.x / ACROSS, across = threadIdx.x % ACROSS;

  INLINE Place(const Matrix& matrix, u32 index) {
    const u32 tiles_down = (matrix.rows + SIDE - 1) / SIDE;
    const u32 in_band = BAND * u32((matrix.cols + SIDE - 1) / SIDE);
    const u32 top = index / in_band * BAND;
    const u32 height = min(BAND, tiles_down - top);
    tile_row = (top + index % in_band % height) * SIDE;
    tile_col = index % in_band / height * SIDE;
  }

  INLINE u32 row(int i) const { return tile_row + down * EACH + i; }
  INLINE u32 col() const { return tile_col + across * EACH; }
  INLINE bool inside(const Matrix& matrix, int i) const { return row(i) < matrix.rows && col() < matrix.cols; }

  // The thread's rows of a matrix of `T`, which are zero outside it.
  template <class T, class Row>
  INLINE void load(const Matrix& from, Row (&rows)[EACH]) const {
#pragma unroll
    for (int i = 0; i < EACH; ++i)
      rows[i] = inside(from, i) ? *reinterpret_cast<const Row*>(from.at<T>(row(i), col())) : Row{};
  }
};

// Four words of four bytes, as a matrix, into its transpose.
INLINE uint4 transpose_words(u32 a, u32 b, u32 c, u32 d) {
  const u32 ab_low = __byte_perm(a, b, 0x5140);
  const u32 ab_high = __byte_perm(a, b, 0x7362);
  const u32 cd_low = __byte_perm(c, d, 0x5140);
  const u32 cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

// Each thread transposes its own bytes in registers, and shared memory then gathers them into whole rows.
INLINE void store_transposed(const uint2 (&rows)[EACH], const Place& place, const Matrix& to) {
  __shared__ uint2 tile[SIDE][ACROSS];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto word = [&](int i) { return half == 0 ? rows[i].x : rows[i].y; };
    const uint4 top = transpose_words(word(0), word(1), word(2), word(3));
    const uint4 bottom = transpose_words(word(4), word(5), word(6), word(7));
    const uint2 columns[4] = {{top.x, bottom.x}, {top.y, bottom.y}, {top.z, bottom.z}, {top.w, bottom.w}};
    // The exclusive or spreads a column over all banks.
#pragma unroll
    for (int i = 0; i < 4; ++i) tile[place.across * EACH + 4 * half + i][place.down ^ place.across] = columns[i];
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    const u32 row = place.tile_col + place.down * EACH + i;
    const u32 col = place.tile_row + place.across * EACH;
    const uint2 bytes = tile[place.down * EACH + i][place.down ^ place.across];
    if (row < to.rows && col < to.cols) *reinterpret_cast<uint2*>(to.at<u8>(row, col)) = bytes;
  }
}

// Scales and rounds the four bf16 elements of two words.
INLINE u32 round_words(u32 first, u32 second, float scale) {
  const auto pair = [&](u32 word) -> u32 {
    return Element<DTYPE>::pack(__uint_as_float(word << 16) * scale, __uint_as_float(word & 0xffff0000) * scale);
  };
  return pair(first) | pair(second) << 16;
}

extern "C" __global__ void __launch_bounds__(THREADS) clear_maxima(Matrix maxima) {
  await_previous_kernel();
  for (u32 row = threadIdx.x; row < maxima.rows; row += THREADS) *maxima.at<float>(row, 0) = 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) find_maximum(Matrix source, u32* maximum) {
  const Place place(source, blockIdx.x);
  await_previous_kernel();
  uint4 rows[EACH];
  place.load<u16>(source, rows);
  Maximum largest;
#pragma unroll
  for (int i = 0; i < EACH; ++i) largest.include(rows[i], int(source.cols) - int(place.col()));
  largest.raise_from_block(maximum);
}

// `transposed` has no data where only one layout is needed.
extern "C" __global__ void __launch_bounds__(THREADS)
    cast(Matrix source, Matrix maxima, float* inverse_scale, Matrix target, Matrix transposed) {
  // The kernel before this one ended on the last tiles, so those are still in L2.
  const Place place(source, gridDim.x - 1 - blockIdx.x);
  await_previous_kernel();
  uint4 wide[EACH];
  place.load<u16>(source, wide);
  float maximum = LEAST_MAXIMUM;
#pragma unroll 1
  for (u32 rank = 0; rank < maxima.rows; ++rank) maximum = fmaxf(maximum, *maxima.at<float>(rank, 0));
  const float scale = LARGEST / maximum;
  if (blockIdx.x == 0 && threadIdx.x == 0) *inverse_scale = 1 / scale;

  uint2 rows[EACH];
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    rows[i] = {round_words(wide[i].x, wide[i].y, scale), round_words(wide[i].z, wide[i].w, scale)};
    if (place.inside(source, i)) *reinterpret_cast<uint2*>(target.at<u8>(place.row(i), place.col())) = rows[i];
  }
  if (transposed.data) store_transposed(rows, place, transposed);
}

extern "C" __global__ void __launch_bounds__(THREADS) transpose(Matrix source, Matrix target) {
  const Place place(source, blockIdx.x);
  await_previous_kernel();
  uint2 rows[EACH];
  place.load<u8>(source, rows);
  store_transposed(rows, place, target);
}
