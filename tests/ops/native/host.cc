// A stand-in for onnxruntime that runs one node, for builds that Python cannot load: those with
// sanitizers, and those for another processor. Each tensor is allocated at its exact size.
//
// With no arguments it lists the instruction sets. With `OP [ATTRIBUTE VALUE]...` it reads tensors
// from standard input and writes the outputs, each as int64s (type, rank, sizes, bytes) and data.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "onnxruntime_api.h"

namespace lowering::ort {
struct Status {
  std::string message;
};
struct Value {
  Type type;
  std::vector<int64_t> shape;
  std::vector<char> bytes;
};
}  // namespace lowering::ort

using namespace lowering::ort;

extern "C" Status* RegisterCustomOps(SessionOptions*, const ApiBase*);
extern "C" const char* LoweringInstructionSet(size_t);

namespace {

std::vector<const CustomOp*> ops;
const CustomOp* chosen;
std::map<std::string, std::string> attributes;
std::deque<Value> inputs;
std::map<size_t, Value> outputs;

template <class Place, class Result>
Status* give(Place* place, Result result) {
  *place = (Place)result;
  return nullptr;
}

Status* CreateStatus(int, const char* message) { return new Status{message}; }
const char* GetErrorMessage(const Status* status) { return status->message.c_str(); }
Status* CreateCustomOpDomain(const char*, Domain**) { return nullptr; }
Status* CustomOpDomain_Add(Domain*, const CustomOp* op) { return give(&ops.emplace_back(), op); }
Status* AddCustomOpDomain(SessionOptions*, Domain*) { return nullptr; }
Status* GetTensorMutableData(const Value* v, void** data) { return give(data, v->bytes.data()); }
Status* GetTensorElementTypeAndShapeDataReference(const Value* value, Type* type,
                                                  const int64_t** sizes, size_t* rank) {
  *type = value->type;
  *sizes = value->shape.data();
  return give(rank, value->shape.size());
}
// A number is a float if it is written with a point or an exponent.
bool has_attribute(const char* name, bool real) {
  return attributes.contains(name) &&
         real == (attributes[name].find_first_of(".e") != std::string::npos);
}
Status* KernelInfoGetAttribute_float(const KernelInfo*, const char* name, float* value) {
  return has_attribute(name, true) ? give(value, std::stof(attributes[name])) : new Status;
}
Status* KernelInfoGetAttribute_int64(const KernelInfo*, const char* name, int64_t* value) {
  return has_attribute(name, false) ? give(value, std::stoll(attributes[name])) : new Status;
}
Status* KernelContext_GetInput(const KernelContext*, size_t index, const Value** value) {
  return give(value, index < inputs.size() ? &inputs[index] : nullptr);
}
Status* KernelContext_GetOutput(KernelContext*, size_t index, const int64_t* sizes, size_t rank,
                                Value** value) {
  const Type type = chosen->GetOutputType(chosen, index);
  size_t bytes = type == Type::kInt8      ? 1
                 : type == Type::kFloat16 ? 2
                 : type == Type::kInt64   ? 8
                                          : 4;
  for (size_t axis = 0; axis < rank; ++axis) bytes *= sizes[axis];
  // All ones is NaN, so an element that is never written shows.
  outputs[index] = {type, {sizes, sizes + rank}, std::vector<char>(bytes, '\xff')};
  return give(value, &outputs[index]);
}
void ReleaseStatus(Status* status) { delete status; }
Status* KernelContext_ParallelFor(const KernelContext*, void (*task)(void*, size_t), size_t count,
                                  size_t, void* state) {
  auto every_other = [&](size_t first) {
    for (size_t i = first; i < count; i += 2) task(state, i);
  };
  std::thread second(every_other, 1);
  every_other(0);
  second.join();
  return nullptr;
}

const Api* GetApi(uint32_t) {
  static void* table[512];
#define FILL(place, name, ...) \
  table[place] = (void*)static_cast<std::add_pointer_t<__VA_ARGS__>>(name);
  LOWERING_ORT_ENTRIES(FILL)
  return reinterpret_cast<const Api*>(table);
}

void check(Status* status) {
  if (!status) return;
  std::fputs(status->message.c_str(), stderr);
  std::_Exit(2);
}

int64_t read_number() {
  int64_t number;
  return std::fread(&number, sizeof number, 1, stdin) ? number : -1;
}

void write_number(int64_t number) { std::fwrite(&number, sizeof number, 1, stdout); }

bool takes_the_inputs(const CustomOp* op) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Type type = op->GetInputType(op, i);
    if (type != Type::kAny && type != inputs[i].type) return false;
  }
  return true;
}

}  // namespace

int main(int count, char** words) {
  if (count == 1) {
    for (size_t i = 0; LoweringInstructionSet(i); ++i) std::puts(LoweringInstructionSet(i));
    return 0;
  }
  for (int i = 2; i + 1 < count; i += 2) attributes[words[i]] = words[i + 1];
  for (int64_t type; (type = read_number()) >= 0;) {
    Value& value = inputs.emplace_back(Value{Type(type), std::vector<int64_t>(read_number()), {}});
    for (int64_t& size : value.shape) size = read_number();
    value.bytes.resize(read_number());
    if (value.bytes.size() && !std::fread(value.bytes.data(), value.bytes.size(), 1, stdin))
      return 3;
  }

  const ApiBase base{GetApi};
  check(RegisterCustomOps(nullptr, &base));
  for (const CustomOp* op : ops) {
    if (op->GetName(op) == std::string(words[1]) && takes_the_inputs(op)) chosen = op;
  }
  if (!chosen) return 3;
  void* node;
  check(chosen->CreateKernelV2(chosen, GetApi(0), nullptr, &node));
  check(chosen->KernelComputeV2(node, nullptr));
  chosen->KernelDestroy(node);

  for (const auto& [index, value] : outputs) {
    write_number(static_cast<int64_t>(value.type));
    write_number(value.shape.size());
    for (int64_t size : value.shape) write_number(size);
    write_number(value.bytes.size());
    if (value.bytes.size()) std::fwrite(value.bytes.data(), 1, value.bytes.size(), stdout);
  }
}
