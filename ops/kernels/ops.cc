#include "ops.h"

#include <algorithm>
#include <cstring>

namespace lowering {
namespace {

bool divides(Index part, Index whole) { return part > 0 && whole % part == 0; }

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
  const Tensor x = call.input(0, 3), cos = call.input(1, 3), sin = call.input(2, 3);
  const Index heads = call.attributes.integers[0];
  call.require(divides(heads, x.shape[2]) && divides(2, x.shape[2] / heads),
               "head_count heads of an even width");
  const Index pairs = x.shape[2] / heads / 2;
  call.require(cos.shape == Shape{x.shape[0], x.shape[1], pairs} && sin.shape == cos.shape,
               "a cosine and a sine for each token and pair");
  kernels.rotary({x.floats(), cos.floats(), sin.floats(), call.output(0, x.shape).floats(),
                  x.shape[0] * x.shape[1], heads, pairs},
                 workers);
}

void swiglu(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor gate = call.input(0, 3), up = call.input(1, 3);
  call.require(gate.shape == up.shape, "gate and up of one shape");
  kernels.swiglu({gate.floats(), up.floats(), call.output(0, up.shape).floats(), up.shape.size()},
                 workers);
}

void loop_gate(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor x = call.input(0, 3), weight = call.input(1, 2), bias = call.input(2, 1);
  const Index heads = weight.shape[0];
  call.require(x.shape[2] > 0 && x.shape[2] == weight.shape.size() && bias.shape[0] == heads,
               "a weight of [heads, head_width] that covers x's width, and a bias for each head");
  const Tensor output = call.output(0, {x.shape[0], x.shape[1], heads});
  kernels.loop_gate({x.floats(), weight.floats(), bias.floats(), output.floats(),
                     x.shape[0] * x.shape[1], heads, weight.shape[1]},
                    workers);
}

void gated_residual(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor a = call.input(0, 3), b = call.input(1, 3), gate = call.input(2, 3);
  const Index heads = gate.shape[2];
  call.require(a.shape == b.shape, "a and b of one shape");
  call.require(gate.shape == Shape{a.shape[0], a.shape[1], heads} && divides(heads, a.shape[2]),
               "a gate for each token and head");
  kernels.gated_residual({a.floats(), b.floats(), gate.floats(), call.output(0, a.shape).floats(),
                          gate.shape.size(), a.shape[2] / heads},
                         workers);
}

void last_positions(Call& call, const Kernels&, const Workers&) {
  const Tensor x = call.input(0, 3);
  const Index wanted = *call.input(1, 0).integers(), to_follow = *call.input(2, 0).integers();
  const Index extra = call.attributes.integers[0];
  call.require(
      std::min({wanted, to_follow, extra}) >= 0 && std::max(wanted, extra) < Index{1} << 62,
      "counts that are not negative");
  const Index tokens = x.shape[1], width = x.shape[2];
  const Index kept = std::clamp<Index>(wanted + extra - to_follow, 0, tokens);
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
  call.require(keys.shape == values.shape && keys.type == values.type, "keys and values alike");
  call.require(keys.type == Type::kFloat32 || keys.type == Type::kFloat16,
               "a float32 or float16 cache");
  call.require(query.shape[0] == batch && mask.shape[0] == batch, "one batch size");
  call.require(query.shape[2] > 0 && divides(head_width, query.shape[2]) &&
                   divides(heads, query.shape[2] / head_width),
               "query heads that divide among the cache's heads");
  call.require(query.shape[1] <= columns, "a mask that covers the queries");
  call.require(window >= 0, "a window that is not negative");
  return {.query = query.floats(),
          .new_keys = nullptr,
          .new_values = nullptr,
          .cache = {keys.data, values.data, keys.type, batch, heads, slots, head_width},
          .mask = mask.integers(),
          .output = call.output(0, query.shape).floats(),
          .queries = query.shape[1],
          .group = query.shape[2] / head_width / heads,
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
  const Index bytes = past.shape.size() * (past.type == Type::kFloat32 ? 4 : 2);
  if (present != past.data && bytes) std::memcpy(present, past.data, bytes);
  return present;
}

void cached_attention(Call& call, const Kernels& kernels, const Workers& workers) {
  const Tensor query = call.input(0, 3), key = call.input(1, 3), value = call.input(2, 3);
  const Tensor keys = call.input(3, 4), values = call.input(4, 4);
  AttentionProblem problem = attention_problem(call, query, keys, values, call.input(5, 2));
  Cache& cache = problem.cache;
  problem.appended = key.shape[1];
  call.require(key.shape == Shape{cache.batch, problem.appended, cache.heads * cache.head_width} &&
                   value.shape == key.shape,
               "new keys and values with the cache's heads");
  call.require(problem.queries <= problem.appended && problem.appended <= problem.columns,
               "a new key for each query, and a mask that covers the new keys");
  call.require(problem.reach <= cache.slots,
               "a cache allocated in advance, with room for the context or the window");
  problem.new_keys = key.floats();
  problem.new_values = value.floats();
  cache.keys = carry_over(call, 1, keys);
  cache.values = carry_over(call, 2, values);
  kernels.attention(problem, workers);
}

}  // namespace

const std::vector<Op>& all_ops() {
  constexpr Type real = Type::kFloat32, half = Type::kFloat16, integer = Type::kInt64,
                 bytes = Type::kUint8, any = Type::kAny;
  const std::vector<const char*> layout = {"row_count", "bits", "span", "offsets"};
  // clang-format off
  static const std::vector<Op> ops = {
      {"PanelLinear", {real, any}, {real}, linear<float_panels, &Kernels::linear>, {"row_count"}},
      {"PanelEmbedding", {integer, any}, {real},
       embedding<float_panels, &Kernels::embedding>, {"row_count"}},
      {"QuantizedLinear", {real, bytes}, {real},
       linear<quantized_panels, &Kernels::quantized_linear>, layout},
      {"QuantizedEmbedding", {integer, bytes}, {real},
       embedding<quantized_panels, &Kernels::quantized_embedding>, layout},
      {"RMSNorm", {real, real}, {real}, rms_norm, {}, "epsilon"},
      {"Rotary", {real, real, real}, {real}, rotary, {"head_count"}},
      {"SwiGLU", {real, real}, {real}, swiglu},
      {"LoopGate", {real, real, real}, {real}, loop_gate},
      {"GatedResidual", {real, real, real}, {real}, gated_residual},
      {"LastPositions", {real, integer, integer}, {real}, last_positions, {"extra"}},
      {"Attention", {real, any, any, integer}, {real}, attention, {"window"}},
      // onnxruntime cannot infer an output's type from two inputs of any type, so each is listed.
      {"CachedAttention", {real, real, real, real, real, integer}, {real, real, real},
       cached_attention, {"window"}},
      {"CachedAttention", {real, real, real, half, half, integer}, {real, half, half},
       cached_attention, {"window"}},
  };
  // clang-format on
  return ops;
}

}  // namespace lowering
