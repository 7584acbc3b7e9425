// The checks between a node and its kernel, for the ops that both providers have.
#pragma once

#include "call.h"

namespace lowering {

inline bool divides(Index part, Index whole) { return part > 0 && whole % part == 0; }

struct RotaryOperands {
  Tensor x, cos, sin, output;
  Index tokens, heads, pairs;
};
// `turned` is how many of each head's channels turn, if not all.
RotaryOperands rotary_operands(const Call& call, std::optional<Index> turned = {});

struct LoopGateOperands {
  Tensor x, weight, bias, output;
  Index tokens, heads, head_width;
};
LoopGateOperands loop_gate_operands(const Call& call);

struct GatedResidualOperands {
  Tensor a, b, gate, output;
  Index heads, head_width;  // the heads of all tokens
};
GatedResidualOperands gated_residual_operands(const Call& call);

// How many of a chunk's tokens stay, by these counts and the attribute `extra`.
Index kept_count(const Call& call, Index tokens, Index wanted, Index to_follow);

// How many of x's positions stay, by the inputs `wanted` and `tokens_to_follow`.
Index kept_positions(const Call& call, const Tensor& x);

// How many query heads share each head of this cache.
Index query_group(const Call& call, const Tensor& query, const Tensor& keys, const Tensor& values);

}  // namespace lowering
