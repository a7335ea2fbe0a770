// Hopper's forward pass, after FlashAttention-3: persistent, warp-specialised, and fed by TMA.
//
// A task is 128 queries of one head. A producer thread takes tasks from a counter, longest first, and loads their tiles
// into one ring. Each of two consumer warpgroups keeps 64 of the queries in registers. It starts the next tile's scores
// Q K^T together with the last tile's P V, and does its softmax while the other warpgroup has the tensor cores
// (ping-pong). That pipeline runs on from one task into the next.
//
// SHARED_BYTES   what the host gives each block
#include "attention/wgmma/softmax.cuh"

constexpr int CONSUMER_WARPS = 8;
constexpr int THREADS = 32 * CONSUMER_WARPS + 128;
constexpr int SLOTS = 6;

// Laid out as the host's `Schedule`.
struct Schedule {
  u32 seq_len, heads, group;  // `group` query heads share a KV head
  u32 all_heads;              // of all sequences
  u32 section;                // how many of those are worked on together, so that their K and V stay in L2
  u32 leaves_room;            // some SMs are for another queue
};

// The first query of the `index`th task.
INLINE Place nth_task(const Schedule& schedule, u32 blocks, u32 index) {
  const u32 first = index / (schedule.section * blocks) * schedule.section;
  const u32 width = min(schedule.section, schedule.all_heads - first);
  const u32 within = index - first * blocks;
  const u32 head = first + within % width;
  return {int(head / schedule.heads), int(head % schedule.heads), int((blocks - 1 - within / width) * BLOCK)};
}

struct Shared {
  u8 tiles[SLOTS][Tile<BLOCK>::BYTES];
  u8 staging[CONSUMER_WARPS][Staging::BYTES];
  u64 full[SLOTS], empty[SLOTS];
  Place tasks[SLOTS];  // beside a tile of Q; a negative row ends the work
};

static_assert(sizeof(Shared) <= SHARED_BYTES);
extern __shared__ __align__(1024) Shared shared[];

// Tiles of Q, K and V pass through the ring in the order of their use.
struct Ring : Cursor<SLOTS> {
  INLINE Tile<BLOCK> tile() const { return {shared_address(shared->tiles[index])}; }
  INLINE u32 full() const { return shared_address(&shared->full[index]); }
  INLINE u32 empty() const { return shared_address(&shared->empty[index]); }

  INLINE void wait_until_empty() const { barrier_wait(empty(), parity ^ 1); }

  INLINE void load(const TensorMap& map, Place place) {
    wait_until_empty();
    barrier_expect(full(), Tile<BLOCK>::BYTES);
    tile().load(map, place, full());
    advance();
  }

  // Waits for the next tile, and returns its position.
  INLINE Ring take() {
    const Ring slot = *this;
    barrier_wait(full(), parity);
    advance();
    return slot;
  }

  INLINE void release() const { warp_arrive(empty()); }
};

// The producer thread. A task starts on the diagonal, and each tile of V follows the next tile of K.
INLINE void produce(const TensorMap& q, const TensorMap& k, const TensorMap& v, const Schedule& schedule,
                    u32* counter) {
  const u32 blocks = (schedule.seq_len + BLOCK - 1) / BLOCK;
  const u32 tasks = blocks * schedule.all_heads;
  // Every block draws one number too many, and the last of those leaves the counter at 0 for the next launch.
  const auto draw = [&] { return atomicInc(counter, tasks + gridDim.x - 1); };
  Ring ring;
  Place values{0, 0, -1};
  for (u32 index = draw(); index < tasks;) {
    const Place task = nth_task(schedule, blocks, index);
    ring.wait_until_empty();
    shared->tasks[ring.index] = task;
    ring.load(q, task);
#pragma unroll 1
    for (Place keys{task.sequence, int(task.head / schedule.group), task.row}; keys.row >= 0; keys.row -= BLOCK) {
      if (keys.row == 0) index = draw();  // it arrives while the last loads wait for room
      ring.load(k, keys);
      if (values.row >= 0) ring.load(v, values);
      values = keys;
    }
  }
  ring.wait_until_empty();
  shared->tasks[ring.index].row = -1;
  barrier_arrive(ring.full());
  ring.advance();
  if (values.row >= 0) ring.load(v, values);
}

struct Consumer {
  const TensorMap& o;
  const Matrix& log_sum_exp;
  const Schedule& schedule;
  int warp;

  Turns turns;
  Ring ring;
  Rounded<HEAD_DIM> queries;
  Weights weights;
  Sums<HEAD_DIM> output;
  bool fresh = true;  // whether the next P V is its task's first
  Softmax softmax;

  INLINE Consumer(const TensorMap& o, const Matrix& log_sum_exp, const Schedule& schedule, int warp)
      : o(o), log_sum_exp(log_sum_exp), schedule(schedule), warp(warp), turns(warp) {}

  INLINE void run() {
    Place task = take_task();
    if (task.row < 0) return;
    first_step();
    while (true) {
#pragma unroll 1
      for (int row = task.row; row > 0; row -= BLOCK) step();
      const Place next = take_task();
      if (next.row < 0) break;
      step_into_next_task(task);
      task = next;
    }
    last_step(task);
  }

 private:
  INLINE Place take_task() {
    const Ring slot = ring.take();
    Place task = shared->tasks[slot.index];
    task.row = uniform(task.row);
    queries.read(slot.tile().from_row(16 * warp));
    // Without the fence, TMA can refill the slot before these reads have been served.
    fence_for_tma();
    slot.release();
    return task;
  }

  INLINE Ring start_scores(Scores& scores) {
    const Ring keys = ring.take();
    turns.await();
    wgmma_begin();
#pragma unroll
    for (int i = 0; i < HEAD_DIM / 16; ++i)
      wgmma<OVER_COLUMNS>(scores, queries.words[i], keys.tile().columns(i), i > 0);
    wgmma_commit();
    return keys;
  }

  INLINE Ring start_output() {
    const Ring values = ring.take();
    start_adding(output, weights, values.tile(), fresh);
    fresh = false;
    return values;
  }

  // Waits for a GEMM that has `LATER` others behind it, and releases the tile that it read.
  template <int LATER, int COUNT>
  static INLINE void finish(float (&sums)[COUNT], const Ring& operand) {
    wgmma_wait<LATER>();
    settle(sums);
    operand.release();
  }

  INLINE void first_step() {
    Scores scores;
    const Ring keys = start_scores(scores);
    turns.pass();
    finish<0>(scores, keys);
    softmax.start(scores, 16 * warp, weights);
    clear(output);
  }

  INLINE void step() {
    Scores scores;
    const Ring keys = start_scores(scores);
    const Ring values = start_output();
    turns.pass();
    finish<1>(scores, keys);
    finish<0>(output, values);
    softmax.extend(scores, weights, output);
  }

  INLINE void step_into_next_task(Place done) {
    Scores scores;
    const Ring keys = start_scores(scores);
    const Ring values = start_output();
    turns.pass();
    finish<1>(scores, keys);
    finish<0>(output, values);
    store(done);
    softmax.start(scores, 16 * warp, weights);
    fresh = true;
  }

  INLINE void last_step(Place done) {
    finish<0>(output, start_output());
    store(done);
    await_staging();
  }

  INLINE void store(Place task) {
    const Place place{task.sequence, task.head, task.row + 16 * warp};
    float* const logs = log_sum_exp.at<float>(place.sequence * schedule.heads + place.head, 0);
    float inverse[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax.row_total(half);
      const int row = place.row + row_of(2 * half);
      if (threadIdx.x % 4 == 0 && row < schedule.seq_len)
        logs[row] = (softmax.reference[half] + __log2f(total)) * (1 / LOG2_E);
      inverse[half] = __fdividef(1, total);
    }
    await_staging();
    store_rows(output, inverse[0], inverse[1], {shared_address(shared->staging[warp])}, o, place);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    attention_forward(const __grid_constant__ TensorMap q, const __grid_constant__ TensorMap k,
                      const __grid_constant__ TensorMap v, const __grid_constant__ TensorMap o,
                      const __grid_constant__ Matrix log_sum_exp, const __grid_constant__ Schedule schedule,
                      u32* counter) {
  const int warp = warp_index();
  if (warp == CONSUMER_WARPS && elect_one()) {
    prefetch_map(q);
    prefetch_map(k);
    prefetch_map(v);
    prefetch_map(o);
    for (Ring ring; ring.parity == 0; ring.advance()) {
      barrier_init(ring.full(), 1);
      barrier_init(ring.empty(), CONSUMER_WARPS);
    }
    publish_barriers();
  }
  __syncthreads();
  await_previous_kernel(!schedule.leaves_room);

  if (warp >= CONSUMER_WARPS) {
    lower_registers<40>();
    if (warp == CONSUMER_WARPS && elect_one()) produce(q, k, v, schedule, counter);
  } else {
    raise_registers<232>();
    Consumer{o, log_sum_exp, schedule, warp}.run();
  }
}
