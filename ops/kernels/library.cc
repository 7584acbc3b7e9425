// Register each op with onnxruntime, and let no exception out.
#include "library.h"

#include <deque>
#include <map>
#include <mutex>
#include <stdexcept>

namespace lowering {
namespace {

struct Registration : ort::CustomOp {
  const Op* op;
  const char* provider;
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
    node.registration.op->run(call);
  });
}

Registration describe(const Op& op, const char* provider) {
  Registration r{{}, &op, provider};
  using Self = const ort::CustomOp*;
  r.version = ort::kApiVersion;
  r.GetName = [](Self self) { return registration_of(self).op->name; };
  r.GetExecutionProviderType = [](Self self) { return registration_of(self).provider; };
  r.GetInputType = [](Self self, size_t i) { return registration_of(self).op->inputs[i]; };
  r.GetInputTypeCount = [](Self self) { return registration_of(self).op->inputs.size(); };
  r.GetOutputType = [](Self self, size_t i) { return registration_of(self).op->outputs[i]; };
  r.GetOutputTypeCount = [](Self self) { return registration_of(self).op->outputs.size(); };
  // Zero means that a tensor is required.
  r.GetInputCharacteristic = r.GetOutputCharacteristic = [](Self, size_t) { return 0; };
  r.GetInputMemoryType = [](Self self, size_t i) {
    const Op& op = *registration_of(self).op;
    return i + op.host_inputs < op.inputs.size() ? ort::kProviderMemory : ort::kHostMemory;
  };
  r.CreateKernelV2 = create_node;
  r.KernelComputeV2 = run_node;
  r.KernelDestroy = [](void* created) { delete static_cast<Node*>(created); };
  return r;
}

// Sessions borrow a domain and its ops, so these are made once and never freed.
ort::Domain* domain_of(const ort::Api& api, const Library& library) {
  static std::mutex mutex;
  static auto& domains = *new std::map<const Library*, ort::Domain*>;
  static auto& registrations = *new std::deque<Registration>;
  const std::lock_guard lock(mutex);
  if (!domains.contains(&library)) {
    ort::Domain* domain = nullptr;
    check(api, api.CreateCustomOpDomain("ai.lowering", &domain));
    for (const Op& op : library.ops) {
      check(api, api.CustomOpDomain_Add(
                     domain, &registrations.emplace_back(describe(op, library.provider))));
    }
    domains[&library] = domain;
  }
  return domains[&library];
}

}  // namespace

ort::Status* register_library(ort::SessionOptions* options, const ort::ApiBase* base,
                              const Library* (*choose)()) {
  const ort::Api* api = base->GetApi(ort::kApiVersion);
  if (!api) return base->GetApi(1)->CreateStatus(ort::kInvalidArgument, "onnxruntime is too old");
  return guarded(*api, [&] {
    if (const Library* library = choose()) {
      check(*api, api->AddCustomOpDomain(options, domain_of(*api, *library)));
    }
  });
}

}  // namespace lowering
