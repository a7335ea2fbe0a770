// One step of an operand in shared memory: filled by cp.async, and read as mma.sync fragments.
//
// The operand keeps the order that it is stored in, cut into strips 128 bytes wide. Within a row,
// the 16-byte units are permuted by the row's number, so that neither the copies nor the fragment
// loads meet a bank conflict, with no padding.
#pragma once
#include "common/block.cuh"
#include "gemm/mma/instruction.cuh"

static_assert(BK * sizeof(In) == 128);
// Elements of K in one instruction.
constexpr int SLICE = 8 * sizeof(Word) / sizeof(In);

template <bool IS_A, bool K_MAJOR, int SIDE>
struct Panel {
  static constexpr int BYTES = SIDE * 128;
  static constexpr int ROWS = K_MAJOR ? SIDE : BK;
  static constexpr int COLS = K_MAJOR ? BK : SIDE;
  // ldmatrix moves 32-bit words along a row, and can transpose only 16-bit elements.
  static constexpr bool LDMATRIX = sizeof(In) == 2 || (K_MAJOR && sizeof(In) == 4);

  // ldmatrix reads 16 bytes of eight rows at a time; plain loads read 32 bytes of four.
  static INLINE u32 offset(u32 row, u32 col) {
    const u32 byte = col * sizeof(In);
    const u32 twist = LDMATRIX ? row % 8 : row % 4 * 2;
    return (byte / 128 * ROWS + row) * 128 + (byte % 128 ^ twist * 16);
  }

  // Where each of a fragment's four words starts. B's are two instructions' worth, one after the other.
  static INLINE int word_side(int word) { return (IS_A ? word % 2 : word / 2) * 8; }
  static INLINE int word_term(int word) { return (IS_A ? word / 2 : word % 2) * (SLICE / 2); }

  // What this thread copies: 16 bytes of every `PASS`th row.
  static constexpr int WIDTH = Vector<In>::SIZE;
  static constexpr int ACROSS = COLS / WIDTH;
  static constexpr int PASS = THREADS / ACROSS;
  const In* from;
  int rows_left, cols_left;
  u32 writing;
  // Where this thread's first fragment starts.
  u32 reading;

  // `first` is the tile's first row of A or column of B, and `side` the warp's first within the tile.
  INLINE Panel(const Matrix& matrix, int first, int k, u32 side) {
    // With stream-K, the compiler would keep all this in registers from one tile to the next.
    const u32 thread = STREAM_K ? opaque(threadIdx.x) : threadIdx.x;
    const int row = thread / ACROSS;
    const int col = thread % ACROSS * WIDTH;
    const int lane = thread % 32;
    const int from_row = (K_MAJOR ? first : k) + row;
    const int from_col = (K_MAJOR ? k : first) + col;
    from = matrix.at<In>(from_row, from_col);
    rows_left = int(matrix.rows) - from_row;
    cols_left = int(matrix.cols) - from_col;
    writing = offset(row, col);
    const u32 along = side + (LDMATRIX ? word_side(lane / 8) + (K_MAJOR ? lane % 8 : 0) : lane / 4);
    const u32 term = LDMATRIX ? word_term(lane / 8) + (K_MAJOR ? 0 : lane % 8) : lane % 4;
    reading = K_MAJOR ? offset(along, term) : offset(term, along);
  }

  // Starts the `part`th of `PARTS` shares of the next step's copies. Past the edge of the matrix is zero, unless the
  // caller knows that the step lies `INSIDE` it.
  template <bool INSIDE, int PARTS>
  INLINE void copy(u32 panel, const Matrix& matrix, int part) {
    const u32 bytes = max(0, min(WIDTH, cols_left)) * sizeof(In);
#pragma unroll
    for (int down = 0; down < ROWS; down += PASS) {
      if (down / PASS * PARTS / (ROWS / PASS) != part) continue;
      copy_async(panel + (writing ^ offset(down, 0) % 128) + down * 128, from,
                 INSIDE             ? 16
                 : down < rows_left ? bytes
                                    : 0);
      from += PASS * matrix.pitch;
    }
    if (part < PARTS - 1) return;
    if constexpr (K_MAJOR) {
      from += BK - ROWS * matrix.pitch;
      cols_left -= BK;
    } else {
      rows_left -= BK;
    }
  }

  // The warp's `index`th 16 rows of A or columns of B.
  INLINE void load(Word (&words)[4], u32 panel, int index, int slice) const {
    // A fragment's distance from the first shares no bit with the thread's own column, so it passes
    // through the permutation as one XOR with a constant.
    const auto address = [&](int along, int term) {
      const u32 distance = K_MAJOR ? offset(along, term) : offset(term, along);
      return panel + (reading ^ distance % 128) + distance / 128 * 128;
    };
#if DTYPE != FP64
    if constexpr (LDMATRIX) load_matrices<!K_MAJOR>(words, address(16 * index, slice * SLICE));
#endif
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if constexpr (!LDMATRIX) load_shared(words[i], address(16 * index + word_side(i), slice * SLICE + word_term(i)));
      // The tensor cores drop the 13 bits that tf32 lacks; adding half of their range rounds instead.
      if constexpr (DTYPE == TF32) words[i] += 1 << 12;
    }
  }
};
