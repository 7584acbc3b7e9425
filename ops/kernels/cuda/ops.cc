// The CUDA library: each op's signature, and the checks between its node and its launcher.
#include <algorithm>
#include <memory>

#include "../library.h"
#include "../operands.h"
#include "launchers.h"

// The tests' emulation of the kernels runs on the CPU provider.
#ifndef LOWERING_PROVIDER
#define LOWERING_PROVIDER "CUDAExecutionProvider"
#endif

namespace lowering {
namespace {

int64_t code(const Tensor& tensor) { return static_cast<int64_t>(tensor.type); }

// Calls a launcher on the node's stream.
template <class Launcher, class... Arguments>
void launch(const Call& call, Launcher launcher, Arguments... arguments) {
  void* stream = nullptr;
  check(call.api, call.api.KernelContext_GetGPUComputeStream(call.context, &stream));
  if (const char* error = launcher(arguments..., stream)) call.fail(error);
}

// Memory from onnxruntime's arena, as an output's is. The arena lends it again only to later work
// on the same stream, so it can be given back as soon as the kernels are queued.
auto borrow(const Call& call, Index bytes) {
  const ort::Api& api = call.api;
  const ort::Value* input = nullptr;
  const ort::MemoryInfo* device = nullptr;
  ort::Allocator* allocator = nullptr;
  check(api, api.KernelContext_GetInput(call.context, size_t{0}, &input));
  check(api, api.GetTensorMemoryInfo(input, &device));
  check(api, api.KernelContext_GetAllocator(call.context, device, &allocator));
  const std::shared_ptr<ort::Allocator> arena(allocator,
                                              [&api](auto* held) { api.ReleaseAllocator(held); });
  void* memory = nullptr;
  check(api, api.KernelContext_GetScratchBuffer(call.context, device, bytes, &memory));
  const auto give_back = [&api, arena](void* lent) {
    api.ReleaseStatus(api.AllocatorFree(arena.get(), lent));
  };
  return std::unique_ptr<void, decltype(give_back)>(memory, give_back);
}

const int32_t* last_places(const Call& call, Index batch) {
  const Tensor last = call.input("last", 1);
  call.require(last.shape[0] == batch, "a last place for each row");
  return static_cast<const int32_t*>(last.data);
}

void loop_gate(const Call& call) {
  const auto [x, weight, bias, output, tokens, heads, head_width] = loop_gate_operands(call);
  launch(call, LoweringLoopGate, code(x), x.data, weight.data, bias.data, output.data, tokens,
         heads, head_width);
}

void gated_residual(const Call& call) {
  const auto [a, b, gate, output, heads, head_width] = gated_residual_operands(call);
  launch(call, LoweringGatedResidual, code(a), a.data, b.data, gate.data, output.data, heads,
         head_width);
}

void rotary(const Call& call) {
  const auto [x, cos, sin, output, tokens, heads, pairs] = rotary_operands(call);
  launch(call, LoweringRotary, code(x), x.data, cos.data, sin.data, output.data, tokens, heads,
         pairs);
}

template <bool kRagged>
void last_positions(const Call& call) {
  const Tensor x = call.input("x", 3);
  const auto [batch, tokens, width, _] = x.shape.axes;
  const int32_t* last = kRagged ? last_places(call, batch) : nullptr;
  const Index kept = kept_positions(call, x);
  launch(call, LoweringLastPositions, code(x), x.data, last,
         call.output(0, {batch, kept, width}, x.type).data, batch, tokens, kept, width);
}

void place_tokens(const Call& call) {
  const Tensor ids = call.input("ids", 2), positions = call.input("positions", 2),
               mask = call.input("mask", 2);
  const Index batch = ids.shape[0], tokens = ids.shape[1], columns = mask.shape[1];
  call.require(positions.shape == ids.shape, "a position for each id");
  call.require(mask.shape[0] == batch && 0 < tokens && tokens <= columns,
               "some tokens, and a mask that covers them");
  launch(call, LoweringPlaceTokens, ids.integers(), positions.integers(), mask.integers(),
         call.output(0, ids.shape, ids.type).integers(),
         call.output(1, ids.shape, ids.type).integers(),
         static_cast<int32_t*>(call.output(2, {batch}, Type::kInt32).data),
         call.output(3, {batch, tokens, 1}).floats(), batch, tokens, columns);
}

void block_embedding(const Call& call) {
  const Tensor ids = call.input("ids", 2), codes = call.input("codes", 3);
  const Tensor scales = call.input("scales", 2), offsets = call.input("offsets", 2);
  const auto [rows, groups, bytes, _] = codes.shape.axes;
  const Index bits = call.integer("bits");
  call.require(bits == 4 || bits == 8, "codes of 4 or 8 bits");
  call.require(scales.shape == Shape{rows, groups} &&
                   (offsets.shape == scales.shape || offsets.shape == Shape{rows, 1}),
               "a scale for each group, and an offset for each group or row");
  const Index group = bytes * 8 / bits;
  const Tensor output = call.output(0, {ids.shape[0], ids.shape[1], groups * group});
  launch(call, LoweringBlockEmbedding, ids.integers(), static_cast<const uint8_t*>(codes.data),
         scales.floats(), offsets.floats(), output.floats(), ids.shape.size(), rows, groups,
         offsets.shape[1], group, bits);
}

// The cache is updated in place when the caller binds one buffer as both past and present.
void* carry_over(const Call& call, size_t output, const Tensor& past) {
  void* present = call.output(output, past.shape, past.type).data;
  const Index bytes = past.shape[2] * past.shape[3] * past.value_bytes();
  if (present != past.data) {
    launch(call, LoweringCopy, present, bytes, past.data, bytes, bytes,
           past.shape[0] * past.shape[1]);
  }
  return present;
}

// How many tokens `key` and `value` add to a cache of these keys.
Index appended_tokens(const Call& call, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& keys) {
  const auto [batch, heads, _, head_width] = keys.shape.axes;
  const Index appended = key.shape[1];
  call.require(key.shape == Shape{batch, appended, heads * head_width} && value.shape == key.shape,
               "new keys and values with the cache's heads");
  call.require(query.shape[0] == batch, "one batch size");
  call.require(query.shape[1] <= appended, "a new key for each query");
  return appended;
}

// What the two attention ops share: their first six inputs, and their outputs.
LoweringAttentionProblem attention_problem(const Call& call) {
  const Tensor query = call.input("query", 3), key = call.input("key", 3),
               value = call.input("value", 3);
  const Tensor keys = call.input("past_keys", 4), values = call.input("past_values", 4);
  LoweringAttentionProblem problem{};
  problem.type = code(query);
  problem.batch = keys.shape[0];
  problem.heads = keys.shape[1];
  problem.slots = keys.shape[2];
  problem.head_width = keys.shape[3];
  problem.queries = query.shape[1];
  problem.group = query_group(call, query, keys, values);
  problem.appended = appended_tokens(call, query, key, value, keys);
  problem.last = last_places(call, problem.batch);
  problem.query = query.data;
  problem.new_keys = key.data;
  problem.new_values = value.data;
  problem.output = call.output(0, query.shape, query.type).data;
  problem.keys = carry_over(call, 1, keys);
  problem.values = carry_over(call, 2, values);
  return problem;
}

void attend(const Call& call, const LoweringAttentionProblem& problem) {
  const auto workspace = borrow(call, LoweringAttentionWorkspaceBytes(&problem));
  launch(call, LoweringAttention, &problem, workspace.get());
}

void loop_attention(const Call& call) {
  LoweringAttentionProblem problem = attention_problem(call);
  const Tensor keys = call.input("first_keys", 4), values = call.input("first_values", 4);
  const Tensor weight = call.input("gate_weight", 2), bias = call.input("gate_bias", 1);
  const Index query_heads = problem.heads * problem.group;
  problem.first_slots = keys.shape[2];
  call.require(
      keys.shape == Shape{problem.batch, problem.heads, problem.first_slots, problem.head_width} &&
          values.shape == keys.shape && problem.first_slots > 0,
      "a first loop's cache with the same heads");
  call.require(
      weight.shape == Shape{query_heads, problem.head_width} && bias.shape[0] == query_heads,
      "a gate for each query head");
  problem.first_keys = keys.data;
  problem.first_values = values.data;
  problem.gate_weight = weight.data;
  problem.gate_bias = bias.data;
  problem.window = call.integer("window");
  call.require(problem.window > 0, "a window");
  attend(call, problem);
}

void float_group_attention(const Call& call) {
  LoweringAttentionProblem problem = attention_problem(call);
  const Index columns = *static_cast<const int32_t*>(call.input("columns", 0).data);
  call.require(problem.queries == problem.appended && columns <= problem.slots,
               "a query for each new key, and a cache allocated in advance for every column");
  call.require(call.integer("heads") == problem.heads &&
                   call.integer("query_heads") == problem.heads * problem.group,
               "as many heads as the attributes say");
  // A first run's padding follows its real tokens, so it does no harm as tokens of its own.
  if (columns == problem.appended) problem.last = nullptr;
  problem.window = std::max<Index>(call.integer("window"), 0);
  attend(call, problem);
}

Library make_library() {
  constexpr Type real = Type::kFloat32, integer = Type::kInt64, count = Type::kInt32;
  const auto on_host = [](std::string_view name, Type type) {
    return Input{.name = name, .type = type, .on_host = true};
  };
  const Input wanted = on_host("wanted", integer), to_follow = on_host("tokens_to_follow", integer);
  const Attribute window = integer_attribute("window"), extra = integer_attribute("extra");
  // clang-format off
  std::vector<Op> ops = {
      {place_tokens,
       {"PlaceTokens", 1, {{"ids", integer}, {"positions", integer}, {"mask", integer}},
        {integer, integer, count, real}}},
      {block_embedding,
       {"BlockEmbedding", 1,
        {{"ids", integer}, {"codes", Type::kUint8}, {"scales", real}, {"offsets", real}},
        {real}, {integer_attribute("bits")}}},
      {float_group_attention,
       {"FloatGroupAttention", 1,
        {{"query", real}, {"key", real}, {"value", real}, {"past_keys", real},
         {"past_values", real}, {"last", count}, on_host("columns", count)},
        {real, real, real},
        {integer_attribute("query_heads"), integer_attribute("heads"), window}}},
  };
  for (const Type t : {real, Type::kFloat16, Type::kBFloat16}) {
    ops.insert(ops.end(), {
        {loop_gate, {"LoopGate", 1, {{"x", t}, {"weight", t}, {"bias", t}}, {t}}},
        {gated_residual, {"GatedResidual", 1, {{"a", t}, {"b", t}, {"gate", t}}, {t}}},
        {loop_attention,
         {"LoopAttention", 1,
          {{"query", t}, {"key", t}, {"value", t}, {"past_keys", t}, {"past_values", t},
           {"last", count}, {"first_keys", t}, {"first_values", t}, {"gate_weight", t},
           {"gate_bias", t}},
          {t, t, t}, {window}}},
        {rotary,
         {"Rotary", 1, {{"x", t}, {"cos", t}, {"sin", t}}, {t}, {integer_attribute("head_count")}}},
        {last_positions<false>, {"LastPositions", 1, {{"x", t}, wanted, to_follow}, {t}, {extra}}},
        {last_positions<true>,
         {"LastRealPositions", 1, {{"x", t}, {"last", count}, wanted, to_follow}, {t}, {extra}}},
    });
  }
  // clang-format on
  return {LOWERING_PROVIDER, ops};
}

}  // namespace

LOWERING_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                               const ort::ApiBase* base) {
  return register_library(options, base, [] {
    static const Library* library = new Library(make_library());
    return library;
  });
}

LOWERING_EXPORT const char* LoweringSignatures() {
  static const std::string json = signatures_of(make_library());
  return json.c_str();
}

}  // namespace lowering
