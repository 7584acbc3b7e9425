#include "call.h"

#include <algorithm>
#include <stdexcept>

namespace lowering {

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

Tensor Call::input(size_t index, size_t rank) {
  const ort::Value* value = nullptr;
  check(api, api.KernelContext_GetInput(context, index, &value));
  const Tensor tensor = open(value);
  seen_[seen_count_++] = tensor.shape;
  require(tensor.shape.rank == rank, "another number of axes in the last input listed");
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
  for (size_t input = 0; input < seen_count_; ++input) {
    message += " [";
    for (size_t axis = 0; axis < seen_[input].rank; ++axis) {
      message += (axis ? ", " : "") + std::to_string(seen_[input][axis]);
    }
    message += "]";
  }
  throw std::invalid_argument(message);
}

}  // namespace lowering
