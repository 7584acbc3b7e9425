// What each of our libraries tells onnxruntime: its provider, and the ops that it has kernels for.
#pragma once

#include <functional>
#include <vector>

#include "call.h"

namespace lowering {

struct Op {
  const char* name;
  std::vector<Type> inputs, outputs;
  std::function<void(Call&)> run;
  std::vector<const char*> integer_attributes = {};
  const char* real_attribute = nullptr;
  size_t host_inputs = 0;  // how many of the last inputs are read on the host, to decide shapes
};

struct Library {
  const char* provider;
  std::vector<Op> ops;
};

// `choose` gives a library that is never freed, or null to leave every op to its body.
ort::Status* register_library(ort::SessionOptions* options, const ort::ApiBase* base,
                              const Library* (*choose)());

}  // namespace lowering

#define LOWERING_EXPORT extern "C" __attribute__((visibility("default")))
