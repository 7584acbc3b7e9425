// The small ops around the blocks. On onnxruntime's own kernels their bodies would leave the
// device, or fail when trimming leaves no tokens.
#include "threads.h"

namespace lowering::cuda {
namespace {

// A block takes a row, and each thread a run of its columns.
__global__ void place_tokens(const int64_t* ids, const int64_t* positions, const int64_t* mask,
                             int64_t* placed_ids, int64_t* placed_positions, int32_t* last,
                             float* faults, Index tokens, Index columns) {
  const Index row = blockIdx.x, first = row * tokens, run = ceiling(columns, kThreads);
  const Index begin = threadIdx.x * run, end = min(begin + run, columns);
  mask += row * columns;
  int* counts = static_cast<int*>(shared_memory());
  int count = 0;
#pragma unroll 8
  for (Index column = begin; column < end; ++column) count += mask[column] != 0;
  counts[threadIdx.x] = count;
  __syncthreads();
  Index before = 0, length = 0;
  for (unsigned thread = 0; thread < kThreads; ++thread) {
    if (thread == threadIdx.x) before = length;
    length += counts[thread];
  }

  const bool starting = tokens == columns;
  const Index past = starting ? 0 : max(length - tokens, Index{0});
  if (threadIdx.x == 0) last[row] = max(length, starting ? Index{1} : tokens) - 1;
  for (Index token = threadIdx.x; token < tokens; token += kThreads) {
    const bool fits = starting || (length >= tokens && positions[first + token] == past + token);
    faults[first + token] = fits ? 0 : NAN;
    placed_positions[first + token] = past + token;
    if (!starting || token >= length) placed_ids[first + token] = starting ? 0 : ids[first + token];
  }
  if (!starting) return;
  for (Index column = begin; column < end; ++column) {
    if (mask[column]) placed_ids[first + before++] = ids[first + column];
  }
}

template <class V>
__global__ void last_positions(const V* x, const int32_t* last, V* output, Index count,
                               Index tokens, Index kept, Index vectors) {
  const Index at = thread_index();
  if (at >= count) return;
  const Index row = at / vectors / kept, place = at / vectors % kept;
  const Index end = last ? min(Index{last[row]} + 1, tokens) : tokens;
  output[at] = x[(row * tokens + max(end - kept + place, Index{0})) * vectors + at % vectors];
}

// A thread turns one vector of a head's first half with its partner in the second.
template <class V>
__global__ void rotary(const V* x, const V* cos, const V* sin, V* output, Index count, Index heads,
                       Index vectors) {
  const Index at = thread_index();
  if (at >= count) return;
  const Index head = at / vectors, low = at + head * vectors;
  const Index angle = head / heads * vectors + at % vectors;
  const V a = x[low], b = x[low + vectors], c = cos[angle], s = sin[angle];
  V first, second;
#pragma unroll
  for (int i = 0; i < V::kSize; ++i) {
    first.set(i, a[i] * c[i] - b[i] * s[i]);
    second.set(i, a[i] * s[i] + b[i] * c[i]);
  }
  output[low] = first;
  output[low + vectors] = second;
}

// A kernel cannot raise an error without making the host wait, so a bad id gives NaN.
__global__ void block_embedding(const int64_t* ids, const uint8_t* codes, const float* scales,
                                const float* offsets, float* output, Index count, Index rows,
                                Index width, bool offset_per_group, int group, int bits) {
  const Index at = thread_index();
  if (at >= count) return;
  const Index id = ids[at / width];
  float value = NAN;
  if (0 <= id && id < rows) {
    const Index weight = id * width + at % width, bit = weight * bits;
    const int code = codes[bit / 8] >> bit % 8 & ((1 << bits) - 1);
    value = scales[weight / group] * (code - (1 << (bits - 1))) +
            offsets[offset_per_group ? weight / group : id];
  }
  output[at] = value;
}

}  // namespace
}  // namespace lowering::cuda

using namespace lowering;
using namespace lowering::cuda;

const char* LoweringPlaceTokens(const int64_t* ids, const int64_t* positions, const int64_t* mask,
                                int64_t* placed_ids, int64_t* placed_positions, int32_t* last,
                                float* faults, int64_t batch, int64_t tokens, int64_t columns,
                                void* stream) {
  return launch(place_tokens, {batch * kThreads, stream, kThreads * sizeof(int)}, ids, positions,
                mask, placed_ids, placed_positions, last, faults, tokens, columns);
}

const char* LoweringLastPositions(int64_t type, const void* x, const int32_t* last, void* output,
                                  int64_t batch, int64_t tokens, int64_t kept, int64_t width,
                                  void* stream) {
  return with_vector(type, width, aligned(x, output), [&]<class V>(V) {
    const Index vectors = width / V::kSize, count = batch * kept * vectors;
    return launch(last_positions<V>, {count, stream}, static_cast<const V*>(x), last,
                  static_cast<V*>(output), count, tokens, kept, vectors);
  });
}

const char* LoweringRotary(int64_t type, const void* x, const void* cos, const void* sin,
                           void* output, int64_t tokens, int64_t heads, int64_t pairs,
                           void* stream) {
  return with_vector(type, pairs, aligned(x, cos, sin, output), [&]<class V>(V) {
    const Index vectors = pairs / V::kSize, count = tokens * heads * vectors;
    return launch(rotary<V>, {count, stream}, static_cast<const V*>(x), static_cast<const V*>(cos),
                  static_cast<const V*>(sin), static_cast<V*>(output), count, heads, vectors);
  });
}

const char* LoweringBlockEmbedding(const int64_t* ids, const uint8_t* codes, const float* scales,
                                   const float* offsets, float* output, int64_t tokens,
                                   int64_t rows, int64_t groups, int64_t offsets_per_row,
                                   int64_t group, int64_t bits, void* stream) {
  const Index width = groups * group, count = tokens * width;
  return launch(block_embedding, {count, stream}, ids, codes, scales, offsets, output, count, rows,
                width, offsets_per_row > 1, group, bits);
}
