// One run of one node: its tensors, as onnxruntime hands them over.
#pragma once

#include <initializer_list>
#include <string>

#include "onnxruntime_api.h"

namespace lowering {

using Index = int64_t;
using ort::Type;

// Throws what onnxruntime reports. library.cc turns every exception back into a status.
void check(const ort::Api& api, ort::Status* status);

struct Shape {
  static constexpr size_t kMostAxes = 4;
  size_t rank = 0;
  Index axes[kMostAxes] = {};

  Shape() = default;
  Shape(std::initializer_list<Index> sizes);
  Index operator[](size_t axis) const { return axes[axis]; }
  Index size() const;
  bool operator==(const Shape&) const = default;
};

struct Tensor {
  void* data;
  Type type;
  Shape shape;

  float* floats() const { return static_cast<float*>(data); }
  int64_t* integers() const { return static_cast<int64_t*>(data); }
  Index value_bytes() const { return type == Type::kFloat32 ? 4 : 2; }  // of the float types
};

// A node's attributes, in the order that its op lists them.
struct Attributes {
  Index integers[4] = {};
  float real = 0;
};

class Call {
 public:
  Call(const ort::Api& api, ort::KernelContext* context, const Attributes& attributes)
      : api(api), context(context), attributes(attributes) {}

  Tensor input(size_t index, size_t rank);
  Tensor output(size_t index, const Shape& shape, Type type = Type::kFloat32) const;
  // Throws unless `holds`, naming the expectation and the shapes of the inputs.
  void require(bool holds, const char* expectation) const;
  [[noreturn]] void fail(std::string message) const;

  const ort::Api& api;
  ort::KernelContext* const context;
  const Attributes attributes;

 private:
  Tensor open(const ort::Value* value) const;

  static constexpr size_t kMostInputs = 10;
  Shape seen_[kMostInputs];
  size_t seen_count_ = 0;
};

}  // namespace lowering
