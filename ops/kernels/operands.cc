#include "operands.h"

#include <algorithm>

namespace lowering {

RotaryOperands rotary_operands(const Call& call, std::optional<Index> turned) {
  const Tensor x = call.input("x", 3), cos = call.input("cos", 3), sin = call.input("sin", 3);
  const Index heads = call.integer("head_count");
  call.require(divides(heads, x.shape[2]) && divides(2, x.shape[2] / heads),
               "head_count heads of an even width");
  const Index head_width = x.shape[2] / heads, pairs = turned.value_or(head_width) / 2;
  call.require(0 < pairs && 2 * pairs <= head_width, "no more channels to turn than a head has");
  call.require(cos.shape == Shape{x.shape[0], x.shape[1], pairs} && sin.shape == cos.shape,
               "a cosine and a sine for each token and pair");
  return {x, cos, sin, call.output(0, x.shape, x.type), x.shape[0] * x.shape[1], heads, pairs};
}

LoopGateOperands loop_gate_operands(const Call& call) {
  const Tensor x = call.input("x", 3), weight = call.input("weight", 2),
               bias = call.input("bias", 1);
  const Index heads = weight.shape[0];
  call.require(x.shape[2] > 0 && x.shape[2] == weight.shape.size() && bias.shape[0] == heads,
               "a weight of [heads, head_width] that covers x's width, and a bias for each head");
  const Tensor output = call.output(0, {x.shape[0], x.shape[1], heads}, x.type);
  return {x, weight, bias, output, x.shape[0] * x.shape[1], heads, weight.shape[1]};
}

GatedResidualOperands gated_residual_operands(const Call& call) {
  const Tensor a = call.input("a", 3), b = call.input("b", 3), gate = call.input("gate", 3);
  const Index heads = gate.shape[2];
  call.require(a.shape == b.shape, "a and b of one shape");
  call.require(gate.shape == Shape{a.shape[0], a.shape[1], heads} && divides(heads, a.shape[2]),
               "a gate for each token and head");
  return {a, b, gate, call.output(0, a.shape, a.type), gate.shape.size(), a.shape[2] / heads};
}

Index kept_count(const Call& call, Index tokens, Index wanted, Index to_follow) {
  const Index extra = call.integer("extra");
  call.require(
      std::min({wanted, to_follow, extra}) >= 0 && std::max(wanted, extra) < Index{1} << 62,
      "counts that are not negative");
  return std::clamp<Index>(wanted + extra - to_follow, 0, tokens);
}

Index kept_positions(const Call& call, const Tensor& x) {
  return kept_count(call, x.shape[1], *call.input("wanted", 0).integers(),
                    *call.input("tokens_to_follow", 0).integers());
}

Index query_group(const Call& call, const Tensor& query, const Tensor& keys, const Tensor& values) {
  const Index heads = keys.shape[1], head_width = keys.shape[3];
  call.require(keys.shape == values.shape && keys.type == values.type, "keys and values alike");
  call.require(query.shape[2] > 0 && divides(head_width, query.shape[2]) &&
                   divides(heads, query.shape[2] / head_width),
               "query heads that divide among the cache's heads");
  return query.shape[2] / head_width / heads;
}

}  // namespace lowering
