// What a kernel takes and gives. The tests check each signature against its op's record.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "onnxruntime_api.h"

namespace lowering {

using Index = int64_t;
using ort::Type;

struct Input {
  std::string_view name;
  Type type;
  bool optional = false;  // a node may leave it out
  bool on_host = false;   // it decides shapes, so a device's kernel reads it on the host
};

using Number = std::variant<Index, float>;

struct Attribute {
  std::string_view name;
  Number fallback;  // it gives the attribute's type, and its default unless it is required
  bool required;
};

inline Attribute integer_attribute(std::string_view name, std::optional<Index> fallback = {}) {
  return {name, fallback.value_or(0), !fallback};
}

inline Attribute real_attribute(std::string_view name, std::optional<float> fallback = {}) {
  return {name, fallback.value_or(0), !fallback};
}

struct Signature {
  std::string name;
  int version;
  std::vector<Input> inputs;
  std::vector<Type> outputs;
  std::vector<Attribute> attributes = {};
};

}  // namespace lowering
