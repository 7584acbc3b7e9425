// Attention's second kernel. A warp takes one head of one token, and a lane four of its channels.
// Some warps merge, gate and blend a row's partial results, and the others append to the cache.
#pragma once

#include "tiling.h"

namespace lowering::cuda {

// Both branches' results, blended. A branch that saw no key gives zeros.
__device__ inline Four merged(const Four* partials, const Plan& plan, int fours, float gate) {
  const int lane = threadIdx.x % kWarp, pitch = fours + 1;
  // Each half of the warp weighs the parts of one branch.
  const bool own = lane >= kMostParts;
  const int part = lane % kMostParts + (own ? plan.first_parts : 0);
  const bool real = part < (own ? plan.parts() : plan.first_parts);
  const Four mine = real ? partials[part * pitch + fours] : Four{-INFINITY, 0};
  const float weight = exp2f(mine[kLargest] - origin(largest_over(kMostParts, mine[kLargest])));
  const float total = sum_over(kMostParts, weight * mine[kTotal]);
  const float share = total == 0 ? 0 : (own ? 1 - gate : gate) * weight / total;

  // With a short window the loads all go out together. Their latency is much of a step's time.
  constexpr int kAtOnce = kMostParts + 1;
  Four sum = {};
  for (int first = 0; first < plan.parts(); first += kAtOnce) {
    Four loaded[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const bool wanted = first + i < plan.parts() && lane < fours;
      loaded[i] = wanted ? partials[(first + i) * pitch + lane] : Four{};
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int holder =
          first + i + (first + i < plan.first_parts ? 0 : kMostParts - plan.first_parts);
      add_scaled(sum, __shfl_sync(kAllLanes, share, holder), loaded[i]);
    }
  }
  return sum;
}

// `row` counts through [batch, queries, heads, group].
template <class T>
__device__ float gate_of(const Problem& problem, Index row) {
  using V = Vector<T, 4>;
  const int lane = threadIdx.x % kWarp, fours = problem.head_width / 4;
  const Index head = row % (problem.heads * problem.group);
  float dot = 0;
  if (lane < fours) {
    const V query = static_cast<const V*>(problem.query)[row * fours + lane];
    const V weight = static_cast<const V*>(problem.gate_weight)[head * fours + lane];
#pragma unroll
    for (int i = 0; i < 4; ++i) dot += query[i] * weight[i];
  }
  const float bias = static_cast<float>(static_cast<const T*>(problem.gate_bias)[head]);
  return sigmoid(sum_over(kWarp, dot) + bias);
}

template <class T>
__device__ void blend(const Problem& problem, const Plan& plan, Index row) {
  const int lane = threadIdx.x % kWarp, fours = problem.head_width / 4;
  const Index token = row / problem.group / problem.heads;
  const Index head = token / problem.queries * problem.heads + row / problem.group % problem.heads;
  const int row_of_head = token % problem.queries * problem.group + row % problem.group;
  const Four* partials = partial_of(problem, plan, head, row_of_head, 0);
  const float gate = plan.first_parts ? gate_of<T>(problem, row) : 0;

  wait_for_previous_kernel();
  const Four sum = merged(partials, plan, fours, gate);
  Vector<T, 4> mixed;
#pragma unroll
  for (int i = 0; i < 4; ++i) mixed.set(i, sum[i]);
  if (lane < fours) static_cast<Vector<T, 4>*>(problem.output)[row * fours + lane] = mixed;
}

// `item` counts through [batch, appended, heads].
template <class T>
__device__ void append(const Problem& problem, Index item) {
  using V = Vector<T, 4>;
  const int lane = threadIdx.x % kWarp, fours = problem.head_width / 4;
  const Index sequence = item / problem.heads / problem.appended;
  if (sequence >= problem.batch || lane >= fours) return;
  const Index age = problem.appended - 1 - item / problem.heads % problem.appended;
  const Index token = length_of(problem, sequence) - 1 - age;
  if (token < 0 || age >= problem.slots) return;
  const V key = static_cast<const V*>(problem.new_keys)[item * fours + lane];
  const V value = static_cast<const V*>(problem.new_values)[item * fours + lane];
  const Index head = sequence * problem.heads + item % problem.heads;
  const Index at = (head * problem.slots + token % problem.slots) * fours + lane;

  wait_for_previous_kernel();  // which may still be reading this slot of the ring
  static_cast<V*>(problem.keys)[at] = key;
  static_cast<V*>(problem.values)[at] = value;
}

template <class T>
__global__ void finish(const __grid_constant__ Problem problem, const __grid_constant__ Plan plan) {
  const Index warp = thread_index() / kWarp, rows = problem.batch * problem.heads * plan.rows;
  if (warp < rows) {
    blend<T>(problem, plan, warp);
  } else {
    append<T>(problem, warp - rows);
  }
}

}  // namespace lowering::cuda
