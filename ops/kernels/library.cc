// Register each op with onnxruntime, and let no exception out.
#include "library.h"

#include <deque>
#include <map>
#include <mutex>
#include <sstream>
#include <stdexcept>

namespace lowering {
namespace {

struct Registration : ort::CustomOp {
  const Op* op;
  const char* provider;
  std::string op_type;
};

const Registration& registration_of(const ort::CustomOp* custom) {
  return *static_cast<const Registration*>(custom);
}

const Signature& signature_of(const ort::CustomOp* custom) {
  return registration_of(custom).op->signature;
}

// onnxruntime finds a kernel by its node's op type, so each version after the first has its own.
std::string op_type_of(const Signature& signature) {
  const std::string name = signature.name;
  return signature.version > 1 ? name + "V" + std::to_string(signature.version) : name;
}

struct Node {
  const ort::Api& api;
  const Op& op;
  std::vector<Number> attributes;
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

// onnxruntime gives one status both for a missing attribute and for one of another type.
std::optional<Number> given_attribute(const ort::Api& api, const ort::KernelInfo* info,
                                      const std::string& name) {
  const auto found = [&api](ort::Status* status) {
    if (status) api.ReleaseStatus(status);
    return !status;
  };
  if (Index n; found(api.KernelInfoGetAttribute_int64(info, name.c_str(), &n))) return n;
  if (float x; found(api.KernelInfoGetAttribute_float(info, name.c_str(), &x))) return x;
  return std::nullopt;
}

Number read_attribute(const ort::Api& api, const ort::KernelInfo* info, const Attribute& wanted) {
  const std::string name(wanted.name);
  const std::optional<Number> given = given_attribute(api, info, name);
  if (given ? given->index() != wanted.fallback.index() : wanted.required) {
    const bool whole = std::holds_alternative<Index>(wanted.fallback);
    throw std::invalid_argument("expected the attribute " + name + ", as " +
                                (whole ? "an integer" : "a float"));
  }
  return given.value_or(wanted.fallback);
}

ort::Status* create_node(const ort::CustomOp* custom, const ort::Api* api,
                         const ort::KernelInfo* info, void** created) {
  return guarded(*api, [&] {
    std::vector<Number> attributes;
    for (const Attribute& attribute : signature_of(custom).attributes) {
      attributes.push_back(read_attribute(*api, info, attribute));
    }
    *created = new Node{*api, *registration_of(custom).op, std::move(attributes)};
  });
}

ort::Status* run_node(void* created, ort::KernelContext* context) {
  const Node& node = *static_cast<Node*>(created);
  return guarded(node.api,
                 [&] { node.op.run(Call(node.api, context, node.op.signature, node.attributes)); });
}

Registration describe(const Op& op, const char* provider) {
  Registration r{{}, &op, provider, op_type_of(op.signature)};
  using Self = const ort::CustomOp*;
  r.version = ort::kApiVersion;
  r.GetName = [](Self self) { return registration_of(self).op_type.c_str(); };
  r.GetExecutionProviderType = [](Self self) { return registration_of(self).provider; };
  r.GetInputType = [](Self self, size_t i) { return signature_of(self).inputs[i].type; };
  r.GetInputTypeCount = [](Self self) { return signature_of(self).inputs.size(); };
  r.GetOutputType = [](Self self, size_t i) { return signature_of(self).outputs[i]; };
  r.GetOutputTypeCount = [](Self self) { return signature_of(self).outputs.size(); };
  r.GetInputCharacteristic = [](Self self, size_t i) {
    return signature_of(self).inputs[i].optional ? ort::kOptional : ort::kRequired;
  };
  r.GetOutputCharacteristic = [](Self, size_t) { return ort::kRequired; };
  r.GetInputMemoryType = [](Self self, size_t i) {
    return signature_of(self).inputs[i].on_host ? ort::kHostMemory : ort::kProviderMemory;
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

template <class Item, class Write>
void write_list(std::ostream& json, const std::vector<Item>& items, Write write) {
  json << "[";
  for (const Item& item : items) {
    if (&item != items.data()) json << ", ";
    write(item);
  }
  json << "]";
}

}  // namespace

std::string signatures_of(const Library& library) {
  std::ostringstream json;
  json << std::boolalpha << std::scientific;
  write_list(json, library.ops, [&](const Op& op) {
    const Signature& signature = op.signature;
    json << R"({"op_type": ")" << op_type_of(signature) << R"(", "version": )" << signature.version
         << R"(, "outputs": )" << signature.outputs.size() << R"(, "inputs": )";
    write_list(json, signature.inputs, [&](const Input& input) {
      json << R"({"name": ")" << input.name << R"(", "optional": )" << input.optional << "}";
    });
    json << R"(, "attributes": )";
    write_list(json, signature.attributes, [&](const Attribute& attribute) {
      json << R"({"name": ")" << attribute.name << R"(", "required": )" << attribute.required
           << R"(, "fallback": )";
      std::visit([&](auto number) { json << number << "}"; }, attribute.fallback);
    });
    json << "}";
  });
  return json.str();
}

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
