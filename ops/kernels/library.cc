// The library's entry points: register each op with onnxruntime, and let no exception out.
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <stdexcept>

#include "cpu/instruction_sets.h"
#include "cpu/workers.h"
#include "ops.h"

namespace lowering {
namespace {

struct Registration : ort::CustomOp {
  const Op* op;
  const Kernels* kernels;
};

const Registration& registration_of(const ort::CustomOp* custom) {
  return *static_cast<const Registration*>(custom);
}

struct Node {
  const ort::Api& api;
  const Registration& registration;
  Attributes attributes;
};

template <class Work>
ort::Status* guarded(const ort::Api& api, Work work) {
  try {
    work();
    return nullptr;
  } catch (const std::exception& error) {
    return api.CreateStatus(ort::kInvalidArgument, error.what());
  }
}

ort::Status* create_node(const ort::CustomOp* custom, const ort::Api* api,
                         const ort::KernelInfo* info, void** created) {
  return guarded(*api, [&] {
    const Registration& registration = registration_of(custom);
    Attributes attributes;
    Index* integer = attributes.integers;
    for (const char* name : registration.op->integer_attributes) {
      check(*api, api->KernelInfoGetAttribute_int64(info, name, integer++));
    }
    if (const char* name = registration.op->real_attribute) {
      check(*api, api->KernelInfoGetAttribute_float(info, name, &attributes.real));
    }
    *created = new Node{*api, registration, attributes};
  });
}

ort::Status* run_node(void* created, ort::KernelContext* context) {
  const Node& node = *static_cast<Node*>(created);
  return guarded(node.api, [&] {
    Call call(node.api, context, node.attributes);
    node.registration.op->run(call, *node.registration.kernels, Workers(node.api, context));
  });
}

Registration describe(const Op& op, const Kernels& kernels) {
  Registration r{{}, &op, &kernels};
  using Self = const ort::CustomOp*;
  r.version = ort::kApiVersion;
  r.GetName = [](Self self) { return registration_of(self).op->name; };
  r.GetExecutionProviderType = [](Self) { return "CPUExecutionProvider"; };
  r.GetInputType = [](Self self, size_t i) { return registration_of(self).op->inputs[i]; };
  r.GetInputTypeCount = [](Self self) { return registration_of(self).op->inputs.size(); };
  r.GetOutputType = [](Self self, size_t i) { return registration_of(self).op->outputs[i]; };
  r.GetOutputTypeCount = [](Self self) { return registration_of(self).op->outputs.size(); };
  // Zero means that a tensor is required, and that it lies in the provider's own memory.
  r.GetInputCharacteristic = r.GetOutputCharacteristic =
      r.GetInputMemoryType = [](Self, size_t) { return 0; };
  r.CreateKernelV2 = create_node;
  r.KernelComputeV2 = run_node;
  r.KernelDestroy = [](void* created) { delete static_cast<Node*>(created); };
  return r;
}

// Sessions borrow a domain and its ops, so these are made once and never freed.
ort::Domain* domain_of(const ort::Api& api, const Kernels& kernels) {
  static std::mutex mutex;
  static auto& domains = *new std::map<const Kernels*, ort::Domain*>;
  static auto& registrations = *new std::deque<Registration>;
  const std::lock_guard lock(mutex);
  if (!domains.contains(&kernels)) {
    ort::Domain* domain = nullptr;
    check(api, api.CreateCustomOpDomain("ai.lowering", &domain));
    for (const Op& op : all_ops()) {
      check(api,
            api.CustomOpDomain_Add(domain, &registrations.emplace_back(describe(op, kernels))));
    }
    domains[&kernels] = domain;
  }
  return domains[&kernels];
}

}  // namespace
}  // namespace lowering

#define LOWERING_EXPORT extern "C" __attribute__((visibility("default")))

// On a processor that has none of our instruction sets no op is registered, and the bodies run.
LOWERING_EXPORT lowering::ort::Status* RegisterCustomOps(lowering::ort::SessionOptions* options,
                                                         const lowering::ort::ApiBase* base) {
  using namespace lowering;
  const ort::Api* api = base->GetApi(ort::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ort::kInvalidArgument, "onnxruntime is too old");
  return guarded(*api, [&] {
    if (const Kernels* kernels = choose_kernels(std::getenv("LOWERING_INSTRUCTION_SET"))) {
      check(*api, api->AddCustomOpDomain(options, domain_of(*api, *kernels)));
    }
  });
}

// The instruction sets that this processor runs, fastest first, and null after the last.
LOWERING_EXPORT const char* LoweringInstructionSet(size_t index) {
  const auto& sets = lowering::instruction_sets();
  return index < sets.size() ? sets[index].name : nullptr;
}
