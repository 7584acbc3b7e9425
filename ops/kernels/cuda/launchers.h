// The CUDA kernels, as plain C. Pointers are the device's, tensors are contiguous, and `type` is
// ONNX's number for float32, float16 or bfloat16. Each op's body in ops/*.py defines its result.
//
// A launcher only queues work on `stream`, so it can be captured in a CUDA graph. It returns null,
// or the message of an error.
#pragma once

#include <stdint.h>

#pragma GCC visibility push(default)
#ifdef __cplusplus
extern "C" {
#endif

const char* LoweringLoopGate(int64_t type, const void* x, const void* weight, const void* bias,
                             void* gate, int64_t tokens, int64_t heads, int64_t head_width,
                             void* stream);

// `heads` counts those of all tokens.
const char* LoweringGatedResidual(int64_t type, const void* a, const void* b, const void* gate,
                                  void* output, int64_t heads, int64_t head_width, void* stream);

// The queries and the new keys are the last tokens of each row. Lengths are read on the device, so
// one captured graph serves every step until a cache is reallocated.
struct LoweringAttentionProblem {
  int64_t type;
  const void* query;                  // [batch, queries, heads, group, head_width]
  const void *new_keys, *new_values;  // [batch, appended, heads, head_width]
  void *keys, *values;  // [batch, heads, slots, head_width], with token p in slot p % slots
  // The first loop's cache, of `first_slots` slots, and its gate. All are null in plain attention.
  const void *first_keys, *first_values, *gate_weight, *gate_bias;
  const int32_t* last;  // [batch]: each row's length, less one. Null if it is `appended`
  void* output;         // shaped as the query
  int64_t batch, queries, appended, heads, group, head_width, slots, first_slots;
  int64_t window;  // zero means every token
};

// The workspace needs no initial values, and holds nothing between calls.
int64_t LoweringAttentionWorkspaceBytes(const struct LoweringAttentionProblem* problem);
const char* LoweringAttention(const struct LoweringAttentionProblem* problem, void* workspace,
                              void* stream);

const char* LoweringPlaceTokens(const int64_t* ids, const int64_t* positions, const int64_t* mask,
                                int64_t* placed_ids, int64_t* placed_positions, int32_t* last,
                                float* faults, int64_t batch, int64_t tokens, int64_t columns,
                                void* stream);

// `last` is null where every row ends in the last position.
const char* LoweringLastPositions(int64_t type, const void* x, const int32_t* last, void* output,
                                  int64_t batch, int64_t tokens, int64_t kept, int64_t width,
                                  void* stream);

const char* LoweringRotary(int64_t type, const void* x, const void* cos, const void* sin,
                           void* output, int64_t tokens, int64_t heads, int64_t pairs,
                           void* stream);

// A row has an offset for each of its groups, or one for all.
const char* LoweringBlockEmbedding(const int64_t* ids, const uint8_t* codes, const float* scales,
                                   const float* offsets, float* output, int64_t tokens,
                                   int64_t rows, int64_t groups, int64_t offsets_per_row,
                                   int64_t group, int64_t bits, void* stream);

// Copies `rows` runs of `bytes`. A pitch is the distance in bytes from one run to the next.
const char* LoweringCopy(void* to, int64_t to_pitch, const void* from, int64_t from_pitch,
                         int64_t bytes, int64_t rows, void* stream);

#ifdef __cplusplus
}
#endif
#pragma GCC visibility pop
