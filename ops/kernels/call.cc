#include "call.h"

#include <algorithm>
#include <stdexcept>

namespace lowering {
namespace {

template <class Parameter>
size_t place_of(std::string_view name, const std::vector<Parameter>& parameters) {
  for (size_t place = 0; place < parameters.size(); ++place) {
    if (parameters[place].name == name) return place;
  }
  throw std::logic_error("the kernel's signature has no " + std::string(name));
}

}  // namespace

void check(const ort::Api& api, ort::Status* status) {
  if (!status) return;
  std::string message = api.GetErrorMessage(status);
  api.ReleaseStatus(status);
  throw std::runtime_error(message);
}

Shape::Shape(std::initializer_list<Index> sizes) : rank(sizes.size()) {
  std::copy(sizes.begin(), sizes.end(), axes);
}

Index Shape::size() const {
  Index product = 1;
  for (size_t axis = 0; axis < rank; ++axis) product *= axes[axis];
  return product;
}

const ort::Value* Call::value_of(std::string_view name) const {
  const ort::Value* value = nullptr;
  check(api, api.KernelContext_GetInput(context, place_of(name, signature_.inputs), &value));
  return value;
}

const Number& Call::attribute(std::string_view name) const {
  return attributes_[place_of(name, signature_.attributes)];
}

Tensor Call::input(std::string_view name, size_t rank) const {
  const Tensor tensor = open(value_of(name));
  if (tensor.shape.rank != rank) {
    fail("expected " + std::to_string(rank) + " axes in " + std::string(name));
  }
  return tensor;
}

Tensor Call::output(size_t index, const Shape& shape, Type type) const {
  ort::Value* value = nullptr;
  check(api, api.KernelContext_GetOutput(context, index, shape.axes, shape.rank, &value));
  const Tensor tensor = open(value);
  require(tensor.type == type, "outputs of the inputs' types");
  return tensor;
}

Tensor Call::open(const ort::Value* value) const {
  require(value, "all its inputs and outputs");
  Tensor tensor{};
  const int64_t* sizes = nullptr;
  check(api, api.GetTensorElementTypeAndShapeDataReference(value, &tensor.type, &sizes,
                                                           &tensor.shape.rank));
  require(tensor.shape.rank <= Shape::kMostAxes, "no tensor of more than four axes");
  std::copy_n(sizes, tensor.shape.rank, tensor.shape.axes);
  check(api, api.GetTensorMutableData(value, &tensor.data));
  return tensor;
}

void Call::require(bool holds, const char* expectation) const {
  if (!holds) fail(std::string("expected ") + expectation);
}

void Call::fail(std::string message) const {
  message += "; the inputs' shapes are";
  for (const Input& input : signature_.inputs) {
    const ort::Value* value = value_of(input.name);
    if (!value) continue;
    Type type;
    const int64_t* sizes = nullptr;
    size_t rank = 0;
    check(api, api.GetTensorElementTypeAndShapeDataReference(value, &type, &sizes, &rank));
    message.append(" ").append(input.name).append("[");
    for (size_t axis = 0; axis < rank; ++axis) {
      message += (axis ? ", " : "") + std::to_string(sizes[axis]);
    }
    message += "]";
  }
  throw std::invalid_argument(message);
}

}  // namespace lowering
