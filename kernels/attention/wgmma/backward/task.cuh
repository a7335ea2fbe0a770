// A block's work: 128 keys of one KV head, against every later query of some query heads of its group.
//
// A step is one tile of 64 queries of one head. The steps go through the heads, and then on to the next tile.
#pragma once
#include "attention/wgmma/backward/scratch.cuh"

constexpr int KEYS = 2 * TOKENS;

// Laid out as the host's `Assignment`.
struct alignas(16) Assignment {
  int sequence, first_head, first_key;
  int ascends;  // whether the tiles run from the diagonal to the end of the sequence, or from the end to the diagonal
};

struct Task {
  Place keys;
  Place first;  // the first step's queries
  int heads, steps;
  bool ascends;

  INLINE Task(const Assignment& assignment, int heads, const Scratch& scratch) : heads(heads) {
    const int head = uniform(assignment.first_head);
    keys = {uniform(assignment.sequence), int(head / (scratch.heads / scratch.kv_heads)),
            uniform(assignment.first_key)};
    ascends = uniform(assignment.ascends);
    first = {keys.sequence, head, ascends ? keys.row : int(scratch.tiles - 1) * TOKENS};
    steps = (scratch.tiles - keys.row / TOKENS) * heads;
  }

  // Moves on to the next step's queries.
  INLINE void advance(Place& queries) const {
    if (++queries.head == first.head + heads) {
      queries.head = first.head;
      queries.row += ascends ? TOKENS : -TOKENS;
    }
  }
};
