#include "product_ops.h"

#include <algorithm>

#include "workers.h"

namespace lowering {
namespace {

constexpr Type kReal = Type::kFloat32;

// The names of a matrix's input, and of the attribute that counts its rows.
struct Matrix {
  std::string_view panels, row_count = "row_count";
};

Index panel_rows(const Call& call, const Tensor& panels, Matrix matrix) {
  const Index rows = call.integer(matrix.row_count);
  call.require(rows > 0 && panels.shape[0] == (rows - 1) / kPanelWidth + 1 && panels.shape[1] > 0,
               "ceil(row_count / 32) panels that are not empty");
  return rows;
}

Index code_bits(const Call& call) {
  const Index bits = call.integer("bits");
  call.require(bits == 4 || bits == 5 || bits == 6 || bits == 8, "4, 5, 6 or 8 bits");
  return bits;
}

Panels float_panels(const Call& call, Matrix matrix) {
  const Tensor panels = call.input(matrix.panels, 3);
  call.require(panels.type == Type::kFloat32 || panels.type == Type::kFloat16 ||
                   panels.type == Type::kBFloat16,
               "float32, float16 or bfloat16 panels");
  call.require(panels.shape[2] == kPanelWidth, "panels that are 32 wide");
  return {panels.data, panels.type, panel_rows(call, panels, matrix), panels.shape[1]};
}

QuantizedPanels quantized_panels(const Call& call, Matrix matrix) {
  const Tensor panels = call.input(matrix.panels, 3);
  const Index bits = code_bits(call), span = call.integer("span");
  const Index offsets = call.integer("offsets");
  call.require(
      (span == 32 || span == 64 || span == 128 || span == 256) && (offsets == 0 || offsets == 1),
      "a known layout");
  const Index groups = span / group_depth(bits), multipliers = groups > 1 ? groups : 0;
  const Index span_bytes = kPanelWidth * ((1 + offsets) * (2 + multipliers) + span * bits / 8);
  call.require(panels.shape[2] == span_bytes, "spans of the layout's size");
  const Index rows = panel_rows(call, panels, matrix), depth = panels.shape[1] * span;
  return {
      static_cast<const uint8_t*>(panels.data), rows, depth, bits, span, span_bytes, offsets == 1};
}

RotatedPanels rotated_panels(const Call& call, Matrix matrix) {
  const Tensor panels = call.input(matrix.panels, 3), balance = call.input("balance", 1);
  const Index bits = code_bits(call), span = call.integer("span");
  call.require(std::ranges::count(kSpans, span), "a known span");
  const Index span_bytes = kPanelWidth * (2 + span * bits / 8), depth = panels.shape[1] * span;
  call.require(panels.shape[2] == span_bytes, "spans of the layout's size");
  call.require(balance.shape[0] == depth, "a balance for each column");
  const Index rows = panel_rows(call, panels, matrix);
  return {static_cast<const uint8_t*>(panels.data),
          rows,
          depth,
          bits,
          span,
          span_bytes,
          balance.floats()};
}

// One way to store a matrix: how to read it, its kernels, and what it adds to each signature.
template <class Weight>
struct Storage {
  std::string prefix;
  Weight (*read)(const Call&, Matrix);
  void (*multiply)(const LinearProblem<Weight>&, const Workers&);
  void (*look_up)(const EmbeddingProblem<Weight>&, const Workers&);
  Type type;
  std::vector<Input> last_inputs;
  std::vector<Attribute> layout;
};

enum Fused { kNorm = 1, kGate = 2, kResidual = 4 };

template <class Weight>
void multiply(const Call& call, const Storage<Weight>& storage, std::span<const Matrix> matrices,
              int fused) {
  const Tensor x = call.input("x", 3);
  LinearProblem<Weight> p{x.floats(), x.shape[0] * x.shape[1], x.shape[2]};
  for (const Matrix& matrix : matrices) {
    const Weight& weight = p.weights[p.count++] = storage.read(call, matrix);
    call.require(weight.depth == p.depth, "x as wide as the weight's input");
    if constexpr (std::is_same_v<Weight, Panels>) {
      call.require(weight.type == p.weights[0].type, "matrices of one type");
    }
  }
  if (fused & kNorm) {
    const Tensor scale = call.input("scale", 1);
    call.require(scale.shape[0] == p.depth, "a scale as wide as x");
    p.norm_scale = scale.floats(), p.epsilon = call.real("epsilon");
  }
  auto shape_of = [&](Index i) { return Shape{x.shape[0], x.shape[1], p.weights[i].rows}; };
  if (fused & kResidual) {
    const Tensor residual = call.input("residual", 3);
    call.require(residual.shape == shape_of(0), "a residual of the product's shape");
    p.residual = residual.floats();
  }
  p.gated = fused & kGate;
  p.gelu = p.gated && call.integer("gelu");
  for (Index i = 0; i < p.count - p.gated; ++i) p.outputs[i] = call.output(i, shape_of(i)).floats();
  if (p.tokens > 0) storage.multiply(p, Workers(call));
}

template <class Weight>
Op product(const Storage<Weight>& storage, const char* name, std::vector<Matrix> matrices,
           int fused) {
  Signature s{storage.prefix + name, 1, {{"x", kReal}}, {}};
  if (fused & kNorm) {
    s.inputs.push_back({"scale", kReal});
    s.attributes.push_back(real_attribute("epsilon"));
  }
  for (const Matrix& matrix : matrices) {
    s.inputs.push_back({matrix.panels, storage.type});
    if (s.attributes.empty() || s.attributes.back().name != matrix.row_count) {
      s.attributes.push_back(integer_attribute(matrix.row_count));
    }
  }
  if (fused & kResidual) s.inputs.push_back({"residual", kReal});
  s.outputs.assign(fused & kGate ? 1 : matrices.size(), kReal);
  return {[=](const Call& call) { multiply(call, storage, matrices, fused); }, s};
}

template <class Weight>
Op embedding(const Storage<Weight>& storage) {
  auto run = [=](const Call& call) {
    const Tensor ids = call.input("ids", 2);
    const Weight table = storage.read(call, {"panels"});
    call.require(std::all_of(ids.integers(), ids.integers() + ids.shape.size(),
                             [&](int64_t id) { return 0 <= id && id < table.rows; }),
                 "token ids inside the vocabulary");
    const Tensor output = call.output(0, {ids.shape[0], ids.shape[1], table.depth});
    storage.look_up({ids.integers(), table, output.floats(), ids.shape.size()}, Workers(call));
  };
  const std::vector<Input> inputs{{"ids", Type::kInt64}, {"panels", storage.type}};
  return {run,
          {storage.prefix + "Embedding", 1, inputs, {kReal}, {integer_attribute("row_count")}}};
}

template <class Weight>
void add_ops(std::vector<Op>& ops, const Storage<Weight>& storage) {
  const std::vector<Matrix> attention{{"query"}, {"key", "key_rows"}, {"value", "key_rows"}};
  for (Op op : {embedding(storage), product(storage, "Linear", {{"panels"}}, 0),
                product(storage, "Residual", {{"panels"}}, kResidual),
                product(storage, "QueryKeyValue", attention, kNorm),
                product(storage, "GateUp", {{"gate"}, {"up"}}, kNorm | kGate)}) {
    std::ranges::copy(storage.last_inputs, std::back_inserter(op.signature.inputs));
    std::ranges::copy(storage.layout, std::back_inserter(op.signature.attributes));
    if (op.signature.name.ends_with("GateUp")) {
      op.signature.attributes.push_back(integer_attribute("gelu", 0));
    }
    ops.push_back(op);
  }
}

}  // namespace

std::vector<Op> product_ops(const Kernels& k) {
  const Attribute bits = integer_attribute("bits"), span = integer_attribute("span");
  const Attribute offsets = integer_attribute("offsets");
  std::vector<Op> ops;
  // clang-format off
  add_ops<Panels>(ops, {"Panel", float_panels, k.linear, k.embedding, Type::kAny, {}, {}});
  add_ops<QuantizedPanels>(ops, {"Quantized", quantized_panels, k.quantized_linear,
                                 k.quantized_embedding, Type::kUint8, {}, {bits, span, offsets}});
  add_ops<RotatedPanels>(ops, {"Rotated", rotated_panels, k.rotated_linear, k.rotated_embedding,
                               Type::kUint8, {{"balance", kReal}}, {bits, span}});
  // clang-format on
  return ops;
}

}  // namespace lowering
