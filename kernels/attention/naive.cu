// Rung 1: one warp for each row of an output, reading its operands straight from global memory.
//
// The lanes divide a head's columns among them, so every score costs a sum across the warp. No score is stored: the
// forward pass uses the online softmax, and the backward pass computes each score twice, for dQ and for dK and dV.
#include "attention/operands.cuh"

constexpr int EACH = HEAD_DIM / 32;

// A lane's columns of one head of one token.
struct Row {
  Sum at[EACH] = {};

  Row() = default;

  INLINE Row(const In* from) {
    for (int i = 0; i < EACH; ++i) at[i] = Input::widen(from[32 * i + threadIdx.x % 32]);
  }

  INLINE Sum dot(const Row& other) const {
    Sum sum = 0;
    for (int i = 0; i < EACH; ++i) sum += at[i] * other.at[i];
    return warp_sum(sum);
  }

  INLINE void scale(Sum factor) {
    for (int i = 0; i < EACH; ++i) at[i] *= factor;
  }

  INLINE void add(Sum factor, const Row& other) {
    for (int i = 0; i < EACH; ++i) at[i] += factor * other.at[i];
  }

  INLINE void store(In* to, Sum factor) const {
    for (int i = 0; i < EACH; ++i) to[32 * i + threadIdx.x % 32] = Input::narrow(factor * at[i]);
  }
};

// The warp's token, in a tensor of so many heads. The last block's spare warps get a sequence past the end.
struct Token {
  int sequence, position, head;

  INLINE Token(const Operands& p, int heads) {
    const u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / 32;
    position = warp % p.seq_len;
    head = warp / p.seq_len % heads;
    sequence = warp / p.seq_len / heads;
  }
};

extern "C" __global__ void attention_naive_forward(const Operands p) {
  const auto [sequence, query, head] = Token(p, p.heads);
  if (sequence >= p.sequences) return;
  const int kv_head = head / p.group();
  const Row q(p.at(p.q, sequence, query, head));
  Row o;
  Sum largest = -1e30f;
  Sum sum = 0;
  for (int key = 0; key <= query; ++key) {
    const Sum score = SCALE * q.dot(p.at(p.k, sequence, key, kv_head));
    if (score > largest) {
      const Sum shrink = exp(largest - score);
      o.scale(shrink);
      sum *= shrink;
      largest = score;
    }
    const Sum weight = exp(score - largest);
    o.add(weight, p.at(p.v, sequence, key, kv_head));
    sum += weight;
  }
  o.store(p.at(p.o, sequence, query, head), 1 / sum);
  if (threadIdx.x % 32 == 0) *p.of_query(p.log_sum_exp, sequence, query, head) = largest + log(sum);
}

// Also writes each query's dO . O to `deltas`, for the kernel below.
extern "C" __global__ void attention_naive_dq(const Operands p, const Matrix deltas) {
  const auto [sequence, query, head] = Token(p, p.heads);
  if (sequence >= p.sequences) return;
  const int kv_head = head / p.group();
  const Row q(p.at(p.q, sequence, query, head));
  const Row d_o(p.at(p.d_o, sequence, query, head));
  const Sum log_sum_exp = *p.of_query(p.log_sum_exp, sequence, query, head);
  const Sum delta = d_o.dot(p.at(p.o, sequence, query, head));
  Row dq;
  for (int key = 0; key <= query; ++key) {
    const Row k(p.at(p.k, sequence, key, kv_head));
    const Sum probability = exp(SCALE * q.dot(k) - log_sum_exp);
    dq.add(probability * (d_o.dot(p.at(p.v, sequence, key, kv_head)) - delta), k);
  }
  dq.store(p.at(p.dq, sequence, query, head), SCALE);
  if (threadIdx.x % 32 == 0) *p.of_query(deltas, sequence, query, head) = delta;
}

extern "C" __global__ void attention_naive_dk_dv(const Operands p, const Matrix deltas) {
  const auto [sequence, key, kv_head] = Token(p, p.kv_heads);
  if (sequence >= p.sequences) return;
  const Row k(p.at(p.k, sequence, key, kv_head));
  const Row v(p.at(p.v, sequence, key, kv_head));
  Row dk, dv;
  for (int head = kv_head * p.group(); head < (kv_head + 1) * p.group(); ++head) {
    for (int query = key; query < p.seq_len; ++query) {
      const Row q(p.at(p.q, sequence, query, head));
      const Row d_o(p.at(p.d_o, sequence, query, head));
      const Sum probability = exp(SCALE * q.dot(k) - *p.of_query(p.log_sum_exp, sequence, query, head));
      dv.add(probability, d_o);
      dk.add(probability * (d_o.dot(v) - *p.of_query(deltas, sequence, query, head)), q);
    }
  }
  dk.store(p.at(p.dk, sequence, key, kv_head), SCALE);
  dv.store(p.at(p.dv, sequence, key, kv_head), 1);
}
