// How attention is cut up. A row is one query head of one token. The rows of a key/value head are
// taken together, so a key is read once for its whole group.
//
// A block takes a tile of rows and one part of the keys of one branch, and leaves a partial result
// for each row: the weighted sum of the values, the largest score, and the sum of the weights.
#pragma once

#include "threads.h"

namespace lowering::cuda {

using Problem = LoweringAttentionProblem;
using Four = Vector<float, 4>;

constexpr int kTileKeys = 64, kWidestHead = 4 * kWarp;
constexpr int kMostParts =
    kWarp / 2;  // of one branch: a lane looks after each when they are merged

// Each warp has `kFragments` fragments of 16 rows. Warps that share rows split each tile's keys.
// Heads are padded with zeros to `kPaddedWidth`, and `kDepth` tiles pass through shared memory.
template <class T, int kPaddedWidth, int kRowWarps, int kRowFragments, int kDepth>
struct Tiling {
  using Value = T;
  static constexpr int kWidth = kPaddedWidth, kFragments = kRowFragments, kBuffers = kDepth;
  static constexpr int kKeyWarps = kWarps / kRowWarps, kWarpKeys = kTileKeys / kKeyWarps;
  static constexpr int kWarpRows = 16 * kFragments, kRows = kRowWarps * kWarpRows;
  static constexpr int kChunk = 16 / sizeof(T);
  static constexpr int kPitch = kWidth + kChunk;  // puts eight rows in different banks
  static constexpr int kSharedBytes = (kRows + kBuffers * kTileKeys) * kPitch * sizeof(T);

  static_assert(kSharedBytes <= 99 << 10, "a block's limit on sm_86, sm_89 and sm_120");
  static_assert(kWarps * kWarpRows * (kWidth + 4) * sizeof(float) <= kSharedBytes,
                "the warps' results take the tiles' place");
};

// A step is bound by memory, and keeps three tiles on their way while it works on one.
template <class T, int kWidth>
using StepTiling = Tiling<T, kWidth, 1, 1, sizeof(T) == 2 ? 4 : 2>;

// A prompt is bound by arithmetic. Two fragments halve a warp's reads of shared memory.
template <class T, int kWidth>
using PromptTiling = Tiling<T, kWidth, kWarps, 2, 2>;

constexpr int kStepRows = 16, kPromptRows = 128;
constexpr int kResidentBlocks = 2;  // as many as fit on a multiprocessor of an A100

struct Plan {
  int rows, row_tiles;
  int first_parts, own_parts;  // of the first loop's keys, and then of the node's own
  Four* partials;              // [batch, heads, rows, parts, head_width / 4 + 1]

  __host__ __device__ int parts() const { return first_parts + own_parts; }
};

// The last Four of a partial result holds these.
constexpr int kLargest = 0, kTotal = 1;

__device__ inline Four* partial_of(const Problem& problem, const Plan& plan, Index head, int row,
                                   int part) {
  const Index index = (head * plan.rows + row) * plan.parts() + part;
  return plan.partials + index * (problem.head_width / 4 + 1);
}

__device__ inline void add_scaled(Four& sum, float weight, Four addend) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.values[i] += weight * addend[i];
}

// Whatever `last` holds, nothing outside the caches is touched.
__device__ inline int length_of(const Problem& problem, Index sequence) {
  if (!problem.last) return problem.appended;
  const Index length = max(Index{problem.last[sequence]} + 1, Index{0});
  return min(length, problem.first_keys ? problem.first_slots : problem.slots);
}

// What scores are measured from. A row that has seen no key has -infinity as its largest.
__device__ inline float origin(float largest) { return largest == -INFINITY ? 0 : largest; }

}  // namespace lowering::cuda
