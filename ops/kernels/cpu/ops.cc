// The CPU library: each op's signature, and the checks between its node and its kernel.
#include <algorithm>
#include <cstdlib>
#include <map>

#include "../library.h"
#include "../operands.h"
#include "instruction_sets.h"
#include "product_ops.h"
#include "sequences.h"
#include "workers.h"

namespace lowering {
namespace {

void rms_norm(const Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor x = call.input("x", 3), scale = call.input("scale", 1);
  const Index width = scale.shape[0];
  call.require(divides(width, x.shape[2]), "a scale whose length divides x's width");
  kernels.rms_norm({x.floats(), scale.floats(), call.output(0, x.shape).floats(),
                    x.shape.size() / width, width, call.real("epsilon")},
                   workers);
}

template <bool kPartial>
void rotary(const Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [x, cos, sin, output, tokens, heads, pairs] =
      kPartial ? rotary_operands(call, call.integer("turned")) : rotary_operands(call);
  kernels.rotary({x.floats(), cos.floats(), sin.floats(), output.floats(), tokens, heads,
                  x.shape[2] / heads, pairs},
                 workers);
}

template <bool kGelu>
void gated_unit(const Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor gate = call.input("gate", 3), up = call.input("up", 3);
  call.require(gate.shape == up.shape, "gate and up of one shape");
  kernels.gated_unit(
      {gate.floats(), up.floats(), call.output(0, up.shape).floats(), up.shape.size(), kGelu},
      workers);
}

void loop_gate(const Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [x, weight, bias, output, tokens, heads, head_width] = loop_gate_operands(call);
  kernels.loop_gate(
      {x.floats(), weight.floats(), bias.floats(), output.floats(), tokens, heads, head_width},
      workers);
}

void gated_residual(const Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [a, b, gate, output, heads, head_width] = gated_residual_operands(call);
  kernels.gated_residual(
      {a.floats(), b.floats(), gate.floats(), output.floats(), heads, head_width}, workers);
}

void last_positions(const Call& call, const Kernels&, const Workers&) {
  const Tensor x = call.input("x", 3);
  const Index tokens = x.shape[1], width = x.shape[2], kept = kept_positions(call, x);
  const Tensor output = call.output(0, {x.shape[0], kept, width});
  for (Index row = 0; row < x.shape[0]; ++row) {
    std::copy_n(x.floats() + ((row + 1) * tokens - kept) * width, kept * width,
                output.floats() + row * kept * width);
  }
}

void packed_last_positions(const Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor x = call.input("x", 3);
  const auto given = sequence_table(call, "sequences", x);
  const Tensor table = call.output(1, {std::ssize(given), kSequenceFields}, Type::kInt64);
  if (given.empty()) return last_positions(call, kernels, workers);

  SequenceRow* kept = static_cast<SequenceRow*>(table.data);
  Index total = 0;
  for (size_t i = 0; i < given.size(); ++i) {
    kept[i] = given[i];
    kept[i].tokens = kept_count(call, given[i].tokens, given[i].wanted, given[i].to_follow);
    total += kept[i].tokens;
  }
  const Index width = x.shape[2];
  float *end = x.floats(), *output = call.output(0, {1, total, width}).floats();
  for (size_t i = 0; i < given.size(); ++i) {
    end += given[i].tokens * width;
    output = std::copy(end - kept[i].tokens * width, end, output);
  }
}

template <Caches kCaches>
void attention(const Call& call, const Kernels& kernels, const Workers& workers) {
  kernels.attention(Sequences::reading(call, kCaches).problem(), workers);
}

template <Caches kCaches>
void cached_attention(const Call& call, const Kernels& kernels, const Workers& workers) {
  kernels.attention(Sequences::appending(call, kCaches).problem(), workers);
}

void peeking_attention(const Call& call, const Kernels& kernels, const Workers& workers) {
  const Sequences sequences = Sequences::peeking(call);
  AttentionProblem problem = sequences.problem();
  problem.peeks = true;
  kernels.attention(problem, workers);
}

Library library_of(const Kernels& kernels) {
  constexpr Type real = Type::kFloat32, half = Type::kFloat16, integer = Type::kInt64,
                 code = Type::kInt8, any = Type::kAny;
  const auto by = [&kernels](void (*run)(const Call&, const Kernels&, const Workers&)) {
    return [&kernels, run](const Call& call) { run(call, kernels, Workers(call)); };
  };
  const Attribute window = integer_attribute("window"), extra = integer_attribute("extra"),
                  spare_slots = integer_attribute("spare_slots"), cap = real_attribute("cap", 0);
  std::vector<Op> ops = product_ops(kernels);
  // clang-format off
  ops.insert(ops.end(), {
      {by(rms_norm),
       {"RMSNorm", 1, {{"x", real}, {"scale", real}}, {real}, {real_attribute("epsilon")}}},
      {by(rotary<false>),
       {"Rotary", 1, {{"x", real}, {"cos", real}, {"sin", real}}, {real},
        {integer_attribute("head_count")}}},
      {by(rotary<true>),
       {"PartialRotary", 1, {{"x", real}, {"cos", real}, {"sin", real}}, {real},
        {integer_attribute("head_count"), integer_attribute("turned")}}},
      {by(gated_unit<false>), {"SwiGLU", 1, {{"gate", real}, {"up", real}}, {real}}},
      {by(gated_unit<true>), {"GeGLU", 1, {{"gate", real}, {"up", real}}, {real}}},
      {by(loop_gate), {"LoopGate", 1, {{"x", real}, {"weight", real}, {"bias", real}}, {real}}},
      {by(gated_residual),
       {"GatedResidual", 1, {{"a", real}, {"b", real}, {"gate", real}}, {real}}},
      {by(last_positions),
       {"LastPositions", 1, {{"x", real}, {"wanted", integer}, {"tokens_to_follow", integer}},
        {real}, {extra}}},
      {by(packed_last_positions),
       {"PackedLastPositions", 1,
        {{"x", real}, {"wanted", integer}, {"tokens_to_follow", integer}, {"sequences", integer}},
        {real, integer}, {extra}}},
      {by(attention<Caches::kPaged>),
       {"PagedAttention", 1,
        {{"query", real}, {"keys", any}, {"values", any}, {"mask", integer},
         {"sequences", integer}, {"pages", integer}},
        {real}, {window, cap}}},
      {by(peeking_attention),
       {"PeekingAttention", 1,
        {{"query", real}, {"key", real}, {"value", real}, {"past_keys", any}, {"past_values", any},
         {"mask", integer}, {"sequences", integer}, {"key_sequences", integer}, {"pages", integer}},
        {real}, {window, spare_slots, cap}}},
      {by(attention<Caches::kPadded>),
       {"Attention", 1, {{"query", real}, {"keys", any}, {"values", any}, {"mask", integer}},
        {real}, {window, cap}}},
      {by(attention<Caches::kRounded>),
       {"RoundedAttention", 1,
        {{"query", real}, {"keys", half}, {"values", half}, {"mask", integer},
         {"sequences", integer}, {"pages", integer}, {"key_codes", code}, {"value_codes", code}},
        {real}, {window, cap}}},
      {by(cached_attention<Caches::kRounded>),
       {"CachedRoundedAttention", 1,
        {{"query", real}, {"key", real}, {"value", real}, {"past_keys", half},
         {"past_values", half}, {"mask", integer}, {"sequences", integer},
         {"key_sequences", integer}, {"pages", integer}, {"past_key_codes", code},
         {"past_value_codes", code}},
        {real, half, half, code, code}, {window, spare_slots, cap}}},
  });
  // onnxruntime cannot infer an output's type from two inputs of any type, so each is listed.
  for (const Type cache : {real, half}) {
    ops.insert(ops.end(), {
        {by(cached_attention<Caches::kPaged>),
         {"CachedPagedAttention", 1,
          {{"query", real}, {"key", real}, {"value", real}, {"past_keys", cache},
           {"past_values", cache}, {"mask", integer}, {"sequences", integer},
           {"key_sequences", integer}, {"pages", integer}},
          {real, cache, cache}, {window, spare_slots, cap}}},
        {by(cached_attention<Caches::kPadded>),
         {"CachedAttention", 1,
          {{"query", real}, {"key", real}, {"value", real}, {"past_keys", cache},
           {"past_values", cache}, {"mask", integer}},
          {real, cache, cache}, {window, cap}}},
    });
  }
  // clang-format on
  return {"CPUExecutionProvider", ops};
}

// On a processor that has none of our instruction sets no op is registered, and the bodies run.
const Library* choose_library() {
  static const auto& libraries = *[] {
    auto* made = new std::map<const Kernels*, Library>;
    for (const InstructionSet& set : instruction_sets()) {
      made->emplace(set.kernels, library_of(*set.kernels));
    }
    return made;
  }();
  const Kernels* kernels = choose_kernels(std::getenv("LOWERING_INSTRUCTION_SET"));
  return kernels ? &libraries.at(kernels) : nullptr;
}

}  // namespace

LOWERING_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                               const ort::ApiBase* base) {
  return register_library(options, base, choose_library);
}

LOWERING_EXPORT const char* LoweringSignatures() {
  static const Kernels none{};  // they are the same for every instruction set
  static const std::string json = signatures_of(library_of(none));
  return json.c_str();
}

// The instruction sets that this processor runs, fastest first, and null after the last.
LOWERING_EXPORT const char* LoweringInstructionSet(size_t index) {
  const auto& sets = instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}

}  // namespace lowering
