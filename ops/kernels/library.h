// What each of our libraries tells onnxruntime: its provider, and the ops that it has kernels for.
#pragma once

#include <functional>
#include <vector>

#include "call.h"

namespace lowering {

struct Op {
  std::function<void(const Call&)> run;
  Signature signature;
};

struct Library {
  const char* provider;
  std::vector<Op> ops;
};

// `choose` gives a library that is never freed, or null to leave every op to its body.
ort::Status* register_library(ort::SessionOptions* options, const ort::ApiBase* base,
                              const Library* (*choose)());

// The signatures of a library's kernels, as JSON.
std::string signatures_of(const Library& library);

}  // namespace lowering

#define LOWERING_EXPORT extern "C" __attribute__((visibility("default")))
