// One run of one node: its tensors, as onnxruntime hands them over.
#pragma once

#include <initializer_list>
#include <span>
#include <string>

#include "signature.h"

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
  int64_t* integers() const { return static_cast<int64_t*>(data); }
  // For the types that a cache can have.
  Index value_bytes() const { return type == Type::kInt8 ? 1 : type == Type::kFloat32 ? 4 : 2; }
};

// Inputs and attributes go by the names in the kernel's signature.
class Call {
 public:
  Call(const ort::Api& api, ort::KernelContext* context, const Signature& signature,
       std::span<const Number> attributes)
      : api(api), context(context), signature_(signature), attributes_(attributes) {}

  Tensor input(std::string_view name, size_t rank) const;
  // Whether the node gives this optional input.
  bool has(std::string_view name) const { return value_of(name); }
  Index integer(std::string_view name) const { return std::get<Index>(attribute(name)); }
  float real(std::string_view name) const { return std::get<float>(attribute(name)); }
  Tensor output(size_t index, const Shape& shape, Type type = Type::kFloat32) const;
  // Throws unless `holds`, naming the expectation and the shapes of the inputs.
  void require(bool holds, const char* expectation) const;
  [[noreturn]] void fail(std::string message) const;

  const ort::Api& api;
  ort::KernelContext* const context;

 private:
  const ort::Value* value_of(std::string_view name) const;
  const Number& attribute(std::string_view name) const;
  Tensor open(const ort::Value* value) const;

  const Signature& signature_;
  const std::span<const Number> attributes_;  // read once, when the node was loaded
};

}  // namespace lowering
