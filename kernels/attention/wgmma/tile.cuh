// Tiles of one head in shared memory: how TMA moves them, and how wgmma and ldmatrix find their parts.
#pragma once
#include "attention/operands.cuh"
#include "common/hopper.cuh"

static_assert(sizeof(In) == 2);
constexpr float LOG2_E = 1.4426950408889634f;

// Where a tile starts. A tensor map has four dimensions: 64 columns, a sequence's rows, the groups of 64 columns, and
// the sequences. So rows past the end of a sequence load as zero and are not stored.
struct Place {
  int sequence, head, row;
};

// A tile is one box for each 64 columns. A box has rows of 128 bytes, under the 128-byte swizzle.
template <int ROWS, int COLS = HEAD_DIM>
struct Tile {
  static constexpr u32 BOX_BYTES = ROWS * 128;
  static constexpr u32 BYTES = COLS / 64 * BOX_BYTES;
  u32 address;

  // The rows from `row` on, which is a multiple of 8.
  INLINE Tile from_row(int row) const { return {address + row * 128}; }

  INLINE Tile<ROWS, 64> box(int index) const { return {address + index * BOX_BYTES}; }

  // wgmma's descriptor of the `step`th 16 columns, for a GEMM that sums over the columns.
  INLINE u64 columns(int step) const { return descriptor(step / 4 * BOX_BYTES + step % 4 * 32); }

  // wgmma's descriptor of the `step`th 16 rows, for a GEMM that sums over the rows.
  INLINE u64 rows(int step) const { return descriptor(step * 16 * 128); }

  // This lane's address for an ldmatrix or stmatrix of the first 16 rows and the `step`th 16 columns.
  INLINE u32 lane_address(int step) const {
    const u32 lane = threadIdx.x % 32;
    const u32 first = address + lane % 16 * 128 + (lane / 16 ^ lane % 8) * 16;
    return (first ^ step % 4 * 32) + step / 4 * BOX_BYTES;
  }

  INLINE void load(const TensorMap& map, Place place, u32 barrier) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
        "[%6];"
        :
        : "r"(address), "l"(&map), "r"(0), "r"(place.row), "r"(place.head * (COLS / 64)), "r"(place.sequence),
          "r"(barrier)
        : "memory");
  }

  INLINE void store(const TensorMap& map, Place place) const {
    asm volatile(
        "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
        "cp.async.bulk.commit_group;"
        :
        : "r"(address), "l"(&map), "r"(0), "r"(place.row), "r"(place.head * (COLS / 64)), "r"(place.sequence)
        : "memory");
  }

 private:
  INLINE u64 descriptor(u32 offset) const {
    constexpr u32 SWIZZLE_128 = 1u << 30;
    constexpr u32 GROUP_STRIDE = 1024 >> 4;
    constexpr u32 BOX_STRIDE = BOX_BYTES >> 4;
    return u64(SWIZZLE_128 | GROUP_STRIDE) << 32 | ((address >> 4) + (offset >> 4) + (BOX_STRIDE << 16));
  }
};
