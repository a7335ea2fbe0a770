// Which tile of which head a block has.
#pragma once
#include "common/matrix.cuh"

// A tile of one head's queries.
struct Queries {
  int sequence, head, first;
};

// The mask makes the tiles unequal, so the longest start first and the short ones
// fill the gaps. That order holds within each `section` of heads, whose operands share L2.
struct Turn {
  int place;  // in the order of length: 0 for the longest tile
  int head;   // counted through all sequences

  INLINE Turn(int tiles, int heads, int section) {
    // Volatile, so that the compiler does not keep an earlier Turn in registers.
    u32 block;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    const int first = block / (tiles * section) * section;
    const int within = block - first * tiles;
    const int width = min(section, heads - first);
    place = within / width;
    head = first + within % width;
  }
};
