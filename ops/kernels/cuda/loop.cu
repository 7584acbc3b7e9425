// LoopGate and GatedResidual. Memory bounds both, so each value is read once, 16 bytes at a time.
#include "threads.h"

namespace lowering::cuda {
namespace {

// A thread takes one head of this many tokens. That shares its weights, and overlaps its loads.
constexpr int kGateTokens = 4;

template <class V, class T = typename V::Value>
__global__ void loop_gate(const V* x, const V* weight, const T* bias, T* gate, Index tokens,
                          int heads, int vectors, int lane_bits) {
  const int lanes = 1 << lane_bits, lane = threadIdx.x & (lanes - 1);
  const Index unit = thread_index() >> lane_bits, first = unit / heads * kGateTokens;
  const int head = unit % heads;

  float dots[kGateTokens] = {};
  for (int at = lane; at < vectors; at += lanes) {
    V loaded[kGateTokens];
#pragma unroll
    for (int t = 0; t < kGateTokens; ++t) {
      loaded[t] = x[(min(first + t, tokens - 1) * heads + head) * vectors + at];
    }
    const V w = weight[head * vectors + at];
#pragma unroll
    for (int t = 0; t < kGateTokens; ++t) {
#pragma unroll
      for (int i = 0; i < V::kSize; ++i) dots[t] += loaded[t][i] * w[i];
    }
  }

  // Each of the first lanes finishes one token.
  float dot = 0;
#pragma unroll
  for (int t = 0; t < kGateTokens; ++t) {
    const float total = sum_over(lanes, dots[t]);
    if (lane == t) dot = total;
  }
  if (lane < kGateTokens && first + lane < tokens) {
    const float share = sigmoid(dot + static_cast<float>(bias[head]));
    gate[(first + lane) * heads + head] = static_cast<T>(share);
  }
}

template <class V, class T = typename V::Value>
__global__ void gated_residual(const V* a, const V* b, const T* gate, V* output, Index count,
                               Index vectors) {
  const Index at = thread_index();
  if (at >= count) return;
  const V from_a = a[at], from_b = b[at];
  const float share = static_cast<float>(gate[at / vectors]);
  V mixed;
#pragma unroll
  for (int i = 0; i < V::kSize; ++i) mixed.set(i, share * from_a[i] + (1 - share) * from_b[i]);
  output[at] = mixed;
}

}  // namespace
}  // namespace lowering::cuda

using namespace lowering;
using namespace lowering::cuda;

const char* LoweringLoopGate(int64_t type, const void* x, const void* weight, const void* bias,
                             void* gate, int64_t tokens, int64_t heads, int64_t head_width,
                             void* stream) {
  return with_vector(type, head_width, aligned(x, weight), [&]<class V>(V) {
    using T = typename V::Value;
    const int vectors = head_width / V::kSize;
    int lane_bits = 0;
    while ((1 << lane_bits) < std::clamp(vectors, kGateTokens, kWarp)) ++lane_bits;
    return launch(loop_gate<V>, {ceiling(tokens, kGateTokens) * heads << lane_bits, stream},
                  static_cast<const V*>(x), static_cast<const V*>(weight),
                  static_cast<const T*>(bias), static_cast<T*>(gate), tokens, heads, vectors,
                  lane_bits);
  });
}

const char* LoweringGatedResidual(int64_t type, const void* a, const void* b, const void* gate,
                                  void* output, int64_t heads, int64_t head_width, void* stream) {
  return with_vector(type, head_width, aligned(a, b, output), [&]<class V>(V) {
    const Index vectors = head_width / V::kSize, count = heads * vectors;
    return launch(gated_residual<V>, {count, stream}, static_cast<const V*>(a),
                  static_cast<const V*>(b), static_cast<const typename V::Value*>(gate),
                  static_cast<V*>(output), count, vectors);
  });
}
