// Attention's first kernel: each block's partial results. It writes to no cache.
#pragma once

#include "softmax.h"

namespace lowering::cuda {

// One block's share of the problem. Tokens are counted from the start of their sequence.
template <class Shape, class T = typename Shape::Value>
struct Share {
  const Problem& problem;
  const Plan& plan;
  int head, part, first_row;  // heads are counted through the batch
  bool own;                   // whether the keys are the node's own, and not the first loop's
  int slots, reach;           // a query sees `reach` tokens, itself included
  int length, cached;         // tokens before `cached` are in the cache, and the rest are new
  int earliest, latest;       // the tokens of the first and the last row
  int begin, end;             // the keys

  __device__ __forceinline__ Share(const Problem& problem, const Plan& plan)
      : problem(problem), plan(plan) {
    const int heads = problem.batch * problem.heads;
    head = blockIdx.x % heads;
    // The longest shares start first: the last rows, and the first loop's keys.
    first_row = (plan.row_tiles - 1 - blockIdx.x / heads % plan.row_tiles) * Shape::kRows;
    part = blockIdx.x / heads / plan.row_tiles;

    own = part >= plan.first_parts;
    slots = own ? problem.slots : problem.first_slots;
    reach = own && problem.window ? min(problem.window, problem.slots) : slots;
    length = length_of(problem, sequence());
    cached = own ? length - problem.appended : length;
    earliest = token_of(0);
    latest = token_of(min(Shape::kRows, plan.rows - first_row) - 1);

    const int oldest = max(earliest - reach + 1, 0);
    const int tiles = ceiling(max(latest + 1 - oldest, 0), kTileKeys);
    const int parts = own ? plan.own_parts : plan.first_parts;
    const int index = own ? part - plan.first_parts : part;
    begin = oldest + tiles * index / parts * kTileKeys;
    end = max(min(oldest + tiles * (index + 1) / parts * kTileKeys, latest + 1), begin);
  }

  __device__ Index sequence() const { return head / static_cast<int>(problem.heads); }
  __device__ int head_in_sequence() const { return head % static_cast<int>(problem.heads); }

  // Negative for the padding before a short sequence.
  __device__ int token_of(int row) const {
    return length - problem.queries + (first_row + row) / static_cast<int>(problem.group);
  }

  // A thread copies one chunk of channels, from every kRowsAtOnce-th row of a tile.
  static constexpr int kChunks = Shape::kWidth / Shape::kChunk, kRowsAtOnce = kThreads / kChunks;
  __device__ static int copied_row() { return threadIdx.x / kChunks; }
  __device__ static int copied_channel() { return threadIdx.x % kChunks * Shape::kChunk; }

  // Starts to copy `kCount` rows, with zeros for those from `wanted` on and for spare channels.
  // A prompt has few such copies, and no registers to spare for unrolling them.
  template <int kCount, class Source>
  __device__ __forceinline__ void copy_rows(T* to, int wanted, Source source) const {
    const int channel = copied_channel();
#pragma unroll(Shape::kFragments == 1 ? kCount : 1)
    for (int done = 0; done < kCount; done += kRowsAtOnce) {
      const int row = done + copied_row();
      const bool real = row < wanted && channel < problem.head_width;
      const void* from = source(row) + channel;
      start_copy(to + row * Shape::kPitch + channel, real ? from : problem.query, real);
    }
  }

  // Most tiles lie in one piece, where every address is a constant past the first.
  __device__ __forceinline__ static void copy_whole_tile(T* to, const T* from) {
    to += copied_row() * Shape::kPitch + copied_channel();
    from += copied_row() * Shape::kWidth + copied_channel();
#pragma unroll
    for (int done = 0; done < kTileKeys; done += kRowsAtOnce) {
      start_copy(to + done * Shape::kPitch, from + done * Shape::kWidth, true);
    }
  }

  __device__ __forceinline__ void copy_queries(T* to) const {
    const int group = problem.group;
    copy_rows<Shape::kRows>(to, plan.rows - first_row, [&](int row) {
      const Index token = sequence() * problem.queries + (first_row + row) / group;
      const Index at = (token * problem.heads + head_in_sequence()) * group;
      return static_cast<const T*>(problem.query) +
             (at + (first_row + row) % group) * problem.head_width;
    });
  }

  __device__ __forceinline__ void copy_tile(T* to, int first, bool of_values) const {
    const int width = problem.head_width, first_slot = first < slots ? first : first % slots;
    const void* keys = own ? problem.keys : problem.first_keys;
    const void* values = own ? problem.values : problem.first_values;
    const T* cache = static_cast<const T*>(of_values ? values : keys) + Index{head} * slots * width;
    if (kTileKeys <= min(min(cached, end) - first, slots - first_slot) && width == Shape::kWidth) {
      return copy_whole_tile(to, cache + Index{first_slot} * width);
    }

    const int fresh_pitch = problem.heads * width;
    const T* fresh = static_cast<const T*>(of_values ? problem.new_values : problem.new_keys) +
                     (sequence() * problem.appended * fresh_pitch + head_in_sequence() * width);
    copy_rows<kTileKeys>(to, end - first, [&](int row) {
      // The cached keys in reach are fewer than the slots, so they wrap at most once.
      const int slot = first_slot + row - (first_slot + row >= slots ? slots : 0);
      const bool old = first + row < cached;
      return (old ? cache : fresh) +
             Index{old ? slot : first + row - cached} * (old ? width : fresh_pitch);
    });
  }

  // Even stages are a tile's keys, and odd ones its values.
  __device__ __forceinline__ void copy_stage(T* buffers, int stage) const {
    const int first = begin + stage / 2 * kTileKeys;
    if (first < end) copy_tile(buffer_of(buffers, stage), first, stage % 2);
    close_copy_group();
  }

  __device__ static T* buffer_of(T* buffers, int stage) {
    return buffers + stage % Shape::kBuffers * kTileKeys * Shape::kPitch;
  }

  // Waits for a stage, and gives the buffer of the one before it to a later one.
  __device__ __forceinline__ const T* await_stage(T* buffers, int stage) const {
    wait_for_copies<Shape::kBuffers - 2>();
    __syncthreads();
    copy_stage(buffers, stage + Shape::kBuffers - 1);
    return buffer_of(buffers, stage);
  }

  // Only a tile at the edge of some row's reach has anything to hide.
  __device__ __forceinline__ void hide(Scores<Shape>& scores, int warp_row, int first_key) const {
    if (first_key + Shape::kWarpKeys - 1 <= earliest && latest - first_key < reach) return;
#pragma unroll
    for (int r = 0; r < 2 * Shape::kFragments; ++r) {
      const int token = token_of(warp_row + RunningSoftmax<Shape>::row_of(r));
      const int first_age = token - first_key - threadIdx.x % 4 * 2;
#pragma unroll
      for (int i = 0; i < Shape::kWarpKeys / 4; ++i) {
        const int age = first_age - i / 2 * 8 - i % 2;
        if (age < 0 || age >= reach) scores[r / 2][i / 2][r % 2 * 2 + i % 2] = -INFINITY;
      }
    }
  }

  // Joins the results of the warps that split a row's keys: [kKeyWarps, kRows, kWidth / 4 + 1].
  __device__ __forceinline__ void write_partials(const Four* staged) const {
    constexpr int kFours = Shape::kWidth / 4, kWarpPitch = Shape::kRows * (kFours + 1);
    const int lane = threadIdx.x % kWarp, fours = problem.head_width / 4;
    if (lane >= fours) return;
    const int rows = min(Shape::kRows, plan.rows - first_row);
    for (int row = threadIdx.x / kWarp; row < rows; row += kWarps) {
      const Four* from = staged + row * (kFours + 1);
      float largest = -INFINITY, total = 0;
#pragma unroll
      for (int w = 0; w < Shape::kKeyWarps; ++w) {
        largest = fmaxf(largest, from[w * kWarpPitch + kFours][kLargest]);
      }
      Four sum = {};
#pragma unroll
      for (int w = 0; w < Shape::kKeyWarps; ++w, from += kWarpPitch) {
        const float weight = exp2f(from[kFours][kLargest] - origin(largest));
        total += weight * from[kFours][kTotal];
        add_scaled(sum, weight, from[lane]);
      }
      Four* to = partial_of(problem, plan, head, first_row + row, part);
      to[lane] = sum;
      if (lane == 0) to[fours] = {largest, total};
    }
  }
};

template <class Shape, class T = typename Shape::Value>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    attend(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan,
           float scale) {
  let_next_kernel_start();
  const Share<Shape> share(problem, plan);
  T* queries = static_cast<T*>(shared_memory());
  T* buffers = queries + Shape::kRows * Shape::kPitch;
  share.copy_queries(queries);
#pragma unroll 1
  for (int stage = 0; stage < Shape::kBuffers - 1; ++stage) share.copy_stage(buffers, stage);

  const int warp = threadIdx.x / kWarp, key_warp = warp % Shape::kKeyWarps;
  const int warp_row = warp / Shape::kKeyWarps * Shape::kWarpRows;
  const int warp_key = key_warp * Shape::kWarpKeys;
  RunningSoftmax<Shape> softmax;
  for (int first = share.begin, stage = 0; first < share.end; first += kTileKeys, stage += 2) {
    Scores<Shape> scores = {};
    const T* keys = share.await_stage(buffers, stage) + warp_key * Shape::kPitch;
    add_scores<Shape>(scores, static_cast<const T*>(queries) + warp_row * Shape::kPitch, keys);
    const T* values = share.await_stage(buffers, stage + 1) + warp_key * Shape::kPitch;
    share.hide(scores, warp_row, first + warp_key);
    softmax.weigh(scores, scale);
    add_values<Shape>(softmax.sums, scores, values);
  }

  wait_for_copies<0>();
  __syncthreads();
  float* staged = static_cast<float*>(shared_memory());
  softmax.store(staged + (key_warp * Shape::kRows + warp_row) * (Shape::kWidth + 4));
  __syncthreads();
  share.write_partials(static_cast<const Four*>(shared_memory()));
}

}  // namespace lowering::cuda
