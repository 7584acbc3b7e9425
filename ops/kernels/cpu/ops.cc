// The CPU library: each op's signature, and the checks between its node and its kernel.
#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>

#include "../library.h"
#include "../operands.h"
#include "instruction_sets.h"
#include "workers.h"

namespace lowering {
namespace {

Index panel_rows(Call& call, const Tensor& panels) {
  const Index rows = call.attributes.integers[0];
  call.require(rows > 0 && panels.shape[0] == (rows - 1) / kPanelWidth + 1 && panels.shape[1] > 0,
               "ceil(row_count / 32) panels that are not empty");
  return rows;
}

Panels float_panels(Call& call) {
  const Tensor panels = call.input(1, 3);
  call.require(panels.type == Type::kFloat32 || panels.type == Type::kFloat16 ||
                   panels.type == Type::kBFloat16,
               "float32, float16 or bfloat16 panels");
  call.require(panels.shape[2] == kPanelWidth, "panels that are 32 wide");
  return {panels.data, panels.type, panel_rows(call, panels), panels.shape[1]};
}

QuantizedPanels quantized_panels(Call& call) {
  const Tensor panels = call.input(1, 3);
  const auto [_, bits, span, offsets] = call.attributes.integers;
  call.require((bits == 4 || bits == 5 || bits == 6 || bits == 8) &&
                   (span == 32 || span == 64 || span == 128 || span == 256) &&
                   (offsets == 0 || offsets == 1),
               "a known layout");
  const Index groups = span / group_depth(bits), multipliers = groups > 1 ? groups : 0;
  const Index span_bytes = kPanelWidth * ((1 + offsets) * (2 + multipliers) + span * bits / 8);
  call.require(panels.shape[2] == span_bytes, "spans of the layout's size");
  return {static_cast<const uint8_t*>(panels.data),
          panel_rows(call, panels),
          panels.shape[1] * span,
          bits,
          span,
          span_bytes,
          offsets == 1};
}

template <auto kReadWeight, auto kKernel>
void linear(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor x = call.input(0, 3);
  const auto weight = kReadWeight(call);
  call.require(x.shape[2] == weight.depth, "x as wide as the weight's input");
  const Tensor output = call.output(0, {x.shape[0], x.shape[1], weight.rows});
  (kernels.*kKernel)({x.floats(), weight, output.floats(), x.shape[0] * x.shape[1]}, workers);
}

template <auto kReadWeight, auto kKernel>
void embedding(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor ids = call.input(0, 2);
  const auto table = kReadWeight(call);
  call.require(std::all_of(ids.integers(), ids.integers() + ids.shape.size(),
                           [&](int64_t id) { return 0 <= id && id < table.rows; }),
               "token ids inside the vocabulary");
  const Tensor output = call.output(0, {ids.shape[0], ids.shape[1], table.depth});
  (kernels.*kKernel)({ids.integers(), table, output.floats(), ids.shape.size()}, workers);
}

void rms_norm(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor x = call.input(0, 3), scale = call.input(1, 1);
  const Index width = scale.shape[0];
  call.require(divides(width, x.shape[2]), "a scale whose length divides x's width");
  kernels.rms_norm({x.floats(), scale.floats(), call.output(0, x.shape).floats(),
                    x.shape.size() / width, width, call.attributes.real},
                   workers);
}

void rotary(Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [x, cos, sin, output, tokens, heads, pairs] = rotary_operands(call);
  kernels.rotary({x.floats(), cos.floats(), sin.floats(), output.floats(), tokens, heads, pairs},
                 workers);
}

void swiglu(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor gate = call.input(0, 3), up = call.input(1, 3);
  call.require(gate.shape == up.shape, "gate and up of one shape");
  kernels.swiglu({gate.floats(), up.floats(), call.output(0, up.shape).floats(), up.shape.size()},
                 workers);
}

void loop_gate(Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [x, weight, bias, output, tokens, heads, head_width] = loop_gate_operands(call);
  kernels.loop_gate(
      {x.floats(), weight.floats(), bias.floats(), output.floats(), tokens, heads, head_width},
      workers);
}

void gated_residual(Call& call, const Kernels& kernels, const Workers& workers) {
  const auto [a, b, gate, output, heads, head_width] = gated_residual_operands(call);
  kernels.gated_residual(
      {a.floats(), b.floats(), gate.floats(), output.floats(), heads, head_width}, workers);
}

void last_positions(Call& call, const Kernels&, const Workers&) {
  const Tensor x = call.input(0, 3);
  const Index tokens = x.shape[1], width = x.shape[2], kept = kept_positions(call, x, 1);
  const Tensor output = call.output(0, {x.shape[0], kept, width});
  for (Index row = 0; row < x.shape[0]; ++row) {
    std::copy_n(x.floats() + ((row + 1) * tokens - kept) * width, kept * width,
                output.floats() + row * kept * width);
  }
}

// What the two attention ops share. Nothing is appended yet.
AttentionProblem attention_problem(Call& call, const Tensor& query, const Tensor& keys,
                                   const Tensor& values, const Tensor& mask) {
  const auto [batch, heads, slots, head_width] = keys.shape.axes;
  const Index columns = mask.shape[1], window = call.attributes.integers[0];
  const Index group = query_group(call, query, keys, values);
  call.require(keys.type == Type::kFloat32 || keys.type == Type::kFloat16,
               "a float32 or float16 cache");
  call.require(mask.shape[0] == batch && query.shape[1] <= columns,
               "a mask that covers the queries");
  call.require(window >= 0, "a window that is not negative");
  return {.query = query.floats(),
          .new_keys = nullptr,
          .new_values = nullptr,
          .cache = {keys.data, values.data, keys.type, batch, heads, slots, head_width},
          .mask = mask.integers(),
          .output = call.output(0, query.shape).floats(),
          .queries = query.shape[1],
          .group = group,
          .appended = 0,
          .columns = columns,
          .reach = window ? std::min(window, columns) : columns};
}

void attention(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor query = call.input(0, 3), keys = call.input(1, 4), values = call.input(2, 4);
  const AttentionProblem problem = attention_problem(call, query, keys, values, call.input(3, 2));
  call.require(problem.columns <= problem.cache.slots, "a key for each column of the mask");
  kernels.attention(problem, workers);
}

// The cache is updated in place when the caller binds one buffer as both past and present.
void* carry_over(Call& call, size_t output, const Tensor& past) {
  void* present = call.output(output, past.shape, past.type).data;
  const Index bytes = past.shape.size() * past.value_bytes();
  if (present != past.data && bytes) std::memcpy(present, past.data, bytes);
  return present;
}

void cached_attention(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor query = call.input(0, 3), key = call.input(1, 3), value = call.input(2, 3);
  const Tensor keys = call.input(3, 4), values = call.input(4, 4);
  AttentionProblem problem = attention_problem(call, query, keys, values, call.input(5, 2));
  Cache& cache = problem.cache;
  problem.appended = appended_tokens(call, query, key, value, keys);
  call.require(problem.appended <= problem.columns, "a mask that covers the new keys");
  call.require(problem.reach <= cache.slots,
               "a cache allocated in advance, with room for the context or the window");
  problem.new_keys = key.floats();
  problem.new_values = value.floats();
  cache.keys = carry_over(call, 1, keys);
  cache.values = carry_over(call, 2, values);
  kernels.attention(problem, workers);
}

Library library_of(const Kernels& kernels) {
  constexpr Type real = Type::kFloat32, half = Type::kFloat16, integer = Type::kInt64,
                 bytes = Type::kUint8, any = Type::kAny;
  const std::vector<const char*> layout = {"row_count", "bits", "span", "offsets"};
  const auto by = [&kernels](void (*run)(Call&, const Kernels&, const Workers&)) {
    return [&kernels, run](Call& call) { run(call, kernels, Workers(call)); };
  };
  // clang-format off
  return {"CPUExecutionProvider", {
      {"PanelLinear", {real, any}, {real},
       by(linear<float_panels, &Kernels::linear>), {"row_count"}},
      {"PanelEmbedding", {integer, any}, {real},
       by(embedding<float_panels, &Kernels::embedding>), {"row_count"}},
      {"QuantizedLinear", {real, bytes}, {real},
       by(linear<quantized_panels, &Kernels::quantized_linear>), layout},
      {"QuantizedEmbedding", {integer, bytes}, {real},
       by(embedding<quantized_panels, &Kernels::quantized_embedding>), layout},
      {"RMSNorm", {real, real}, {real}, by(rms_norm), {}, "epsilon"},
      {"Rotary", {real, real, real}, {real}, by(rotary), {"head_count"}},
      {"SwiGLU", {real, real}, {real}, by(swiglu)},
      {"LoopGate", {real, real, real}, {real}, by(loop_gate)},
      {"GatedResidual", {real, real, real}, {real}, by(gated_residual)},
      {"LastPositions", {real, integer, integer}, {real}, by(last_positions), {"extra"}},
      {"Attention", {real, any, any, integer}, {real}, by(attention), {"window"}},
      // onnxruntime cannot infer an output's type from two inputs of any type, so each is listed.
      {"CachedAttention", {real, real, real, real, real, integer}, {real, real, real},
       by(cached_attention), {"window"}},
      {"CachedAttention", {real, real, real, half, half, integer}, {real, half, half},
       by(cached_attention), {"window"}},
  }};
  // clang-format on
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

// The instruction sets that this processor runs, fastest first, and null after the last.
LOWERING_EXPORT const char* LoweringInstructionSet(size_t index) {
  const auto& sets = instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}

}  // namespace lowering
