// The checks between a node and its kernel, for the ops that both providers have.
#pragma once

#include "call.h"

namespace lowering {

inline bool divides(Index part, Index whole) { return part > 0 && whole % part == 0; }

struct RotaryOperands {
  Tensor x, cos, sin, output;
  Index tokens, heads, pairs;
};
RotaryOperands rotary_operands(Call& call);

struct LoopGateOperands {
  Tensor x, weight, bias, output;
  Index tokens, heads, head_width;
};
LoopGateOperands loop_gate_operands(Call& call);

struct GatedResidualOperands {
  Tensor a, b, gate, output;
  Index heads, head_width;  // the heads of all tokens
};
GatedResidualOperands gated_residual_operands(Call& call);

// How many of x's positions stay, by the two counts that start at the input `counts`.
Index kept_positions(Call& call, const Tensor& x, size_t counts);

// How many query heads share each head of this cache.
Index query_group(const Call& call, const Tensor& query, const Tensor& keys, const Tensor& values);

// How many tokens `key` and `value` add to a cache of these keys.
Index appended_tokens(const Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& keys);

}  // namespace lowering
