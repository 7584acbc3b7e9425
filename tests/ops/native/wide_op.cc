// A library whose one kernel, for version 2 of its op, has 12 inputs and 7 attributes.
// It returns their values, with -1 for an input that the node leaves out.
#include "library.h"

namespace lowering {
namespace {

Library make_library() {
  Signature signature{"Echo", 2, {}, {Type::kFloat32}};
  for (const char* name : {"a", "b", "c", "d", "e", "f", "g", "h", "i", "j", "k", "l"}) {
    signature.inputs.push_back({.name = name, .type = Type::kFloat32, .optional = *name > 'j'});
  }
  signature.attributes = {integer_attribute("m"),     integer_attribute("n", 20),
                          integer_attribute("o", 30), integer_attribute("p", 40),
                          integer_attribute("q", 50), real_attribute("r", 0.5f),
                          real_attribute("s", 0.25f)};
  const auto echo = [signature](const Call& call) {
    float* next = call.output(0, {19}).floats();
    for (const Input& input : signature.inputs) {
      *next++ = call.has(input.name) ? *call.input(input.name, 0).floats() : -1;
    }
    for (const char* name : {"m", "n", "o", "p", "q"}) *next++ = call.integer(name);
    for (const char* name : {"r", "s"}) *next++ = call.real(name);
  };
  return {"CPUExecutionProvider", {{echo, signature}}};
}

const Library* library() {
  static const Library* made = new Library(make_library());
  return made;
}

}  // namespace

LOWERING_EXPORT ort::Status* RegisterCustomOps(ort::SessionOptions* options,
                                               const ort::ApiBase* base) {
  return register_library(options, base, library);
}

LOWERING_EXPORT const char* LoweringSignatures() {
  static const std::string json = signatures_of(*library());
  return json.c_str();
}

}  // namespace lowering
