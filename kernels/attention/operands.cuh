// What the attention kernels are compiled with, and their argument.
//
// DTYPE      the type of Q, K, V, O and their gradients
// HEAD_DIM   the columns of one head
#pragma once
#include "common/ptx.cuh"

using Input = Element<DTYPE>;
using In = Input::Stored;
using Sum = Input::Sum;

static_assert(HEAD_DIM == 64 || HEAD_DIM == 128);
// 1 / sqrt(HEAD_DIM), by which Q K^T is multiplied.
constexpr Sum SCALE = HEAD_DIM == 64 ? 0.125 : 0.08838834764831845;

// Laid out as the host's `Operands`. A tensor has one row per token, sequence after sequence, and its heads side by
// side. The forward pass has no gradients.
struct Operands {
  Matrix q, k, v, o;
  Matrix log_sum_exp;  // a row for each head of each sequence, and a column for each query
  Matrix d_o, dq, dk, dv;
  int sequences, seq_len, heads, kv_heads;

  // The query heads that share one KV head.
  INLINE int group() const { return heads / kv_heads; }

  // One head of one token.
  INLINE In* at(const Matrix& tensor, int sequence, int position, int head) const {
    return tensor.at<In>(u64(sequence) * seq_len + position, head * HEAD_DIM);
  }

  // One query's element of a matrix that is laid out as `log_sum_exp`.
  INLINE Sum* of_query(const Matrix& matrix, int sequence, int position, int head) const {
    return matrix.at<Sum>(sequence * heads + head, position);
  }
};
