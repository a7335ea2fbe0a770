// Carries one step of an operand from global memory to shared memory through registers, 16 bytes
// per load, so that the loads can be in flight while the step before is multiplied.
//
// The loop needs no bounds tests. Rows and columns past the edge of C repeat the last ones, since
// their results are never stored; and the one step that can run past K is fetched first, apart.
#pragma once
#include "common/block.cuh"

template <bool K_MAJOR, int SIDE>
struct Fetcher {
  static constexpr int WIDTH = Vector<In>::SIZE;
  static constexpr int ACROSS = (K_MAJOR ? BK : SIDE) / WIDTH;
  static constexpr int VECTORS = SIDE * BK / WIDTH;
  static constexpr int COUNT = (VECTORS + THREADS - 1) / THREADS;

  Vector<In> held[COUNT];
  const In* from[COUNT];
  u64 advance;

  // Whether the thread has an `i`th vector, and where that lies in the step, as the operand is stored.
  static INLINE bool has(int i) { return (i + 1) * THREADS <= VECTORS || threadIdx.x + i * THREADS < VECTORS; }
  static INLINE int row(int i) {
    return THREADS % ACROSS ? (threadIdx.x + i * THREADS) / ACROSS : threadIdx.x / ACROSS + i * (THREADS / ACROSS);
  }
  static INLINE int col(int i) { return (threadIdx.x + i * (THREADS % ACROSS)) % ACROSS * WIDTH; }

  // Starts out holding the block's last step. `first` is the tile's first row of A or column of B.
  INLINE Fetcher(const Matrix& matrix, int first, const Block& block) {
    advance = K_MAJOR ? BK : BK * matrix.pitch;
    const int terms_left = int(K_MAJOR ? matrix.cols : matrix.rows) - block.k - (block.steps - 1) * BK;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      from[i] = K_MAJOR ? matrix.at<In>(min(first + row(i), int(matrix.rows) - 1), block.k + col(i))
                        : matrix.at<In>(block.k + row(i), min(first + col(i), (int(matrix.cols) - 1) / WIDTH * WIDTH));
      const int term = K_MAJOR ? col(i) : row(i);
      held[i] = {};
      if (has(i) && term < terms_left)
        held[i] = *reinterpret_cast<const Vector<In>*>(from[i] + (block.steps - 1) * advance);
#pragma unroll
      for (int j = 1; K_MAJOR && j < WIDTH; ++j)
        if (term + j >= terms_left) held[i].at[j] = 0;
    }
  }

  // Fetches the other steps, one per call.
  INLINE void fetch() {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (has(i)) held[i] = load_read_only(from[i]);
      from[i] += advance;
    }
  }
};
