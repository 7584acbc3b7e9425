// One run of one node: its tensors, as onnxruntime hands them over.
#pragma once

#include <initializer_list>
#include <string>

#include "problems.h"

namespace lowering {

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
  const int64_t* integers() const { return static_cast<const int64_t*>(data); }
};

// A node's attributes, in the order that its op lists them.
struct Attributes {
  Index integers[4] = {};
  float real = 0;
};

class Call {
 public:
  Call(const ort::Api& api, ort::KernelContext* context, const Attributes& attributes)
      : attributes(attributes), api_(api), context_(context) {}

  Tensor input(size_t index, size_t rank);
  Tensor output(size_t index, const Shape& shape, Type type = Type::kFloat32) const;
  // Throws unless `holds`, naming the expectation and the shapes of the inputs.
  void require(bool holds, const char* expectation) const;

  const Attributes attributes;

 private:
  Tensor open(const ort::Value* value) const;

  static constexpr size_t kMostInputs = 8;
  const ort::Api& api_;
  ort::KernelContext* context_;
  Shape seen_[kMostInputs];
  size_t seen_count_ = 0;
};

}  // namespace lowering
