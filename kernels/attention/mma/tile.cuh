// Some tokens of one head in shared memory: filled by cp.async, and multiplied as mma.sync fragments.
//
// Within a row, the 16-byte units are permuted by the row's number, so that neither the copies nor ldmatrix meet a bank
// conflict.
//
// THREADS   threads in a block
#pragma once
#include "attention/operands.cuh"
#include "gemm/mma/instruction.cuh"

constexpr u32 ROW_BYTES = HEAD_DIM * sizeof(In);
constexpr u32 UNITS = ROW_BYTES / 16;
// exp(SCALE x) is exp2(EXPONENT x).
constexpr float EXPONENT = SCALE * 1.4426950408889634f;
// The score of a key that comes after its query.
constexpr float MASKED = -1e30f;

// A warp's 32 rows of a result, as 2 x COLS / 8 fragments of mma.sync's C.
template <int COLS>
struct Sums {
  float at[2][COLS / 8][4] = {};

  // The row and column of `at[i][j][e]`.
  static INLINE int row(int i, int e) { return 16 * i + e / 2 * 8 + threadIdx.x % 32 / 4; }
  static INLINE int col(int j, int e) { return 8 * j + threadIdx.x % 4 * 2 + e % 2; }

  // Calls `visit(element, i, j, e)` for each of the thread's elements.
  template <class Visit>
  INLINE void for_each(Visit visit) {
#pragma unroll
    for (int n = 0; n < COLS; ++n) visit(at[n / 4 % 2][n / 8][n % 4], n / 4 % 2, n / 8, n % 4);
  }

  // Rounds 16 rows and columns to a fragment of A, which has the layout of two of C.
  INLINE void round(u32 (&a)[4], int i, int slice) const {
#pragma unroll
    for (int word = 0; word < 4; ++word) {
      const float* pair = &at[i][2 * slice + word / 2][word % 2 * 2];
      a[word] = Input::pack(pair[0], pair[1]);
    }
  }

  // Adds the product of 32 rows of A and 16 columns of B to the `index`th 16 columns.
  INLINE void add(const u32 (&a)[2][4], const u32 (&b)[4], int index) {
    mma(at[0][2 * index], a[0], b[0], b[1]);
    mma(at[1][2 * index], a[1], b[0], b[1]);
    mma(at[1][2 * index + 1], a[1], b[2], b[3]);
    mma(at[0][2 * index + 1], a[0], b[2], b[3]);
  }
};

INLINE void write_shared(u32 to, u32 word) {
  asm volatile("st.shared.u32 [%0], %1;" : : "r"(to), "r"(word) : "memory");
}

// Rows of `HEAD_DIM` elements.
struct Tile {
  u32 address;

  INLINE u32 at(u32 row, u32 unit) const { return address + row * ROW_BYTES + (unit ^ row % 8) * 16; }

  // The tile from a row on, which must be a multiple of 8.
  INLINE Tile below(u32 row) const { return {address + row * ROW_BYTES}; }

  // Starts copying `ROWS` rows, of which those from `present` on become zero. All threads must call it.
  template <int ROWS>
  INLINE void fill(const In* first, u32 pitch, int present) const {
    constexpr int PASS = THREADS / UNITS;
    const int row = threadIdx.x / UNITS;
    const int unit = threadIdx.x % UNITS;
    const u32 to = at(row, unit);
    const In* from = first + (row * pitch + unit * Vector<In>::SIZE);
    if (present >= ROWS) {
#pragma unroll
      for (int down = 0; down < ROWS; down += PASS, from += PASS * pitch) copy_async(to + down * ROW_BYTES, from, 16);
    } else {
#pragma unroll 1
      for (int down = 0; down < ROWS; down += PASS, from += PASS * pitch)
        copy_async(to + down * ROW_BYTES, from, row + down < present ? 16 : 0);
    }
  }

  // Copies the first `present` of `ROWS` rows out. All threads must call it.
  template <int ROWS>
  INLINE void store(In* first, u64 pitch, int present) const {
    const int unit = threadIdx.x % UNITS;
#pragma unroll
    for (int down = 0; down < ROWS; down += THREADS / UNITS) {
      const int row = down + threadIdx.x / UNITS;
      if (row < present) reinterpret_cast<uint4*>(first + row * pitch)[unit] = read_shared<uint4>(at(row, unit));
    }
  }

  // Rounds a warp's sums into the tile's first 32 rows, from column `first` on.
  template <int COLS>
  INLINE void write(const Sums<COLS>& sums, int first = 0) const {
#pragma unroll
    for (int n = 0; n < COLS; n += 2) {
      const int i = n / 4 % 2;
      const int j = n / 8;
      const int e = n % 4;
      const u32 pair = Input::pack(sums.at[i][j][e], sums.at[i][j][e + 1]);
      write_shared(at(sums.row(i, e), first / 8 + j) + threadIdx.x % 4 * 4, pair);
    }
  }

  // Loads 16 rows and columns, the `down`th and the `across`th. The lane gives the address of one row of 8 elements.
  template <bool TRANSPOSE>
  INLINE void load(u32 (&words)[4], u32 row, u32 unit, int down, int across) const {
    // The distance shares no bit with the lane's own unit, so it passes through the permutation as one XOR.
    const u32 own = Tile{0}.at(row, unit);
    load_matrices<TRANSPOSE>(words, address + (own ^ across % 4 * 32) + across / 4 * 128 + down * 16 * ROW_BYTES);
  }

  INLINE void load_as_a(u32 (&a)[4], int down, int across) const {
    load<false>(a, threadIdx.x % 16, threadIdx.x / 16 % 2, down, across);
  }

  // As B of a GEMM that sums over the tile's columns.
  INLINE void load_rows_as_b(u32 (&b)[4], int down, int across) const {
    load<false>(b, threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2, down, across);
  }

  // As B of a GEMM that sums over the tile's rows. `first` is a multiple of every column that `across` reaches.
  INLINE void load_cols_as_b(u32 (&b)[4], int down, int across, int first = 0) const {
    load<true>(b, threadIdx.x % 16, first / 8 + threadIdx.x / 16 % 2, down, across);
  }
};

// Adds the dot products of the first 32 rows of `a` with the first `COLS` rows of `b`.
template <int COLS>
INLINE void add_dots(Sums<COLS>& sums, Tile a, Tile b) {
#pragma unroll
  for (int slice = 0; slice < HEAD_DIM / 16; ++slice) {
    u32 of_a[2][4], of_b[4];
    a.load_as_a(of_a[0], 0, slice);
    a.load_as_a(of_a[1], 1, slice);
#pragma unroll
    for (int j = 0; j < COLS / 16; ++j) {
      b.load_rows_as_b(of_b, j, slice);
      sums.add(of_a, of_b, j);
    }
  }
}

// Adds the `slice`th 16 rows of `b`, weighted by 32 x 16 `weights`. The sums are those of the columns from `first` on.
template <int COLS>
INLINE void add_weighted(Sums<COLS>& sums, const u32 (&weights)[2][4], Tile b, int slice, int first = 0) {
#pragma unroll
  for (int j = 0; j < COLS / 16; ++j) {
    u32 of_b[4];
    b.load_cols_as_b(of_b, slice, j, first);
    sums.add(weights, of_b, j);
  }
}
