// The ops that have kernels: their signatures, and the checks between a node and its kernel.
#pragma once

#include <vector>

#include "call.h"

namespace lowering {

struct Op {
  const char* name;
  std::vector<Type> inputs, outputs;
  void (*run)(Call&, const Kernels&, const Workers&);
  std::vector<const char*> integer_attributes = {};
  const char* real_attribute = nullptr;
};

const std::vector<Op>& all_ops();

}  // namespace lowering
