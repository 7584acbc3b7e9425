// What a kernel is handed: pointers and sizes that ops.cc has already checked.
#pragma once

#include "../call.h"

namespace lowering {

constexpr Index kPanelWidth = 32;

// [ceil(rows / kPanelWidth), depth, kPanelWidth], as ops/cpu/panels.py describes.
struct Panels {
  const void* data;
  Type type;
  Index rows, depth;
};

// [ceil(rows / kPanelWidth), depth / span, span_bytes], as ops/cpu/quantized_panels.py describes.
struct QuantizedPanels {
  const uint8_t* data;
  Index rows, depth, bits, span, span_bytes;
  bool offsets;
};

constexpr Index group_depth(Index bits) { return bits == 6 ? 16 : 32; }

// The lengths that the Hadamard transform is compiled for.
constexpr Index kSpans[] = {256, 192, 128, 64, 32};

// [ceil(rows / kPanelWidth), depth / span, span_bytes], as ops/cpu/rotated_panels.py describes.
struct RotatedPanels {
  const uint8_t* data;
  Index rows, depth, bits, span, span_bytes;
  const float* balance;  // [depth]
};

// One input times up to three matrices, which differ only in their rows.
template <class Weight>
struct LinearProblem {
  static constexpr Index kMostMatrices = 3;
  const float* x;  // [tokens, depth]
  Index tokens, depth;
  const float* norm_scale = nullptr;  // [depth]; if it is given, x goes through RMSNorm first
  float epsilon = 0;

  Index count = 0;
  Weight weights[kMostMatrices] = {};
  float* outputs[kMostMatrices] = {};  // each [tokens, its weight's rows]
  const float* residual = nullptr;     // shaped as the one output, and added to it
  bool gated = false;                  // the one output is SwiGLU of two products
  bool gelu = false;                   // or GeGLU
};

template <class Weight>
struct EmbeddingProblem {
  const int64_t* ids;  // [tokens]
  Weight table;
  float* output;  // [tokens, table.depth]
  Index tokens;
};

struct RmsNormProblem {
  const float *x, *scale;  // [runs, width], [width]
  float* output;
  Index runs, width;
  float epsilon;
};

struct RotaryProblem {
  const float *x, *cos, *sin;  // [tokens, heads, head_width], and [tokens, pairs] twice
  float* output;
  Index tokens, heads, head_width, pairs;  // the channels after the pairs are kept
};

struct GatedUnitProblem {
  const float *gate, *up;
  float* output;
  Index size;
  bool gelu;
};

struct LoopGateProblem {
  const float *x, *weight, *bias;  // [tokens, heads, head_width], [heads, head_width], [heads]
  float* output;                   // [tokens, heads]
  Index tokens, heads, head_width;
};

struct GatedResidualProblem {
  const float *a, *b, *gate;  // [heads, head_width] twice, and [heads]; heads of all tokens
  float* output;
  Index heads, head_width;
};

// One sequence's pages in a pool, whose keys and values are [pages, heads, page_slots, row_size].
// Its slots run through its pages in order, and column c is in slot c % slots.
struct Cache {
  void *keys, *values;
  const int64_t* pages;
  Index heads, page_slots, row_size, slots;
};

struct Sequence {
  const float* query;                  // [queries, heads, group, head_width]: the last columns
  const float *new_keys, *new_values;  // [appended, heads, head_width]: likewise
  Cache cache;
  const int64_t* mask;  // [columns], or null if there is no padding
  float* output;        // shaped as the query
  Index queries, appended, columns;
  Index reach;  // how many columns a query sees, its own included
};

struct AttentionProblem {
  const Sequence* sequences;
  Index count;
  Type type;  // of the caches
  Index heads, group, head_width;
  float cap;           // of the scores, or 0
  bool peeks = false;  // the new keys are seen, but not stored
};

class Workers;

struct Kernels {
  void (*linear)(const LinearProblem<Panels>&, const Workers&);
  void (*embedding)(const EmbeddingProblem<Panels>&, const Workers&);
  void (*quantized_linear)(const LinearProblem<QuantizedPanels>&, const Workers&);
  void (*quantized_embedding)(const EmbeddingProblem<QuantizedPanels>&, const Workers&);
  void (*rotated_linear)(const LinearProblem<RotatedPanels>&, const Workers&);
  void (*rotated_embedding)(const EmbeddingProblem<RotatedPanels>&, const Workers&);
  void (*rms_norm)(const RmsNormProblem&, const Workers&);
  void (*rotary)(const RotaryProblem&, const Workers&);
  void (*gated_unit)(const GatedUnitProblem&, const Workers&);
  void (*loop_gate)(const LoopGateProblem&, const Workers&);
  void (*gated_residual)(const GatedResidualProblem&, const Workers&);
  void (*attention)(const AttentionProblem&, const Workers&);
};

}  // namespace lowering
