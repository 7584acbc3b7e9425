// Compiles only if our declarations of onnxruntime's C API agree with its real header.
#include <onnxruntime_c_api.h>

#include "onnxruntime_api.h"

using namespace lowering::ort;

#define ENTRY(place, name, ...) static_assert(offsetof(OrtApi, name) == place * sizeof(void*));
LOWERING_ORT_ENTRIES(ENTRY)
LOWERING_ORT_DEVICE_ENTRIES(ENTRY)

#define FIELD(name) static_assert(offsetof(OrtCustomOp, name) == offsetof(CustomOp, name));
FIELD(version)
FIELD(GetName)
FIELD(GetExecutionProviderType)
FIELD(GetInputType)
FIELD(GetInputTypeCount)
FIELD(GetOutputType)
FIELD(GetOutputTypeCount)
FIELD(KernelDestroy)
FIELD(GetInputCharacteristic)
FIELD(GetOutputCharacteristic)
FIELD(GetInputMemoryType)
FIELD(CreateKernelV2)
FIELD(KernelComputeV2)
static_assert(sizeof(OrtCustomOp) == sizeof(CustomOp));
static_assert(offsetof(OrtApiBase, GetApi) == offsetof(ApiBase, GetApi));

static_assert(kApiVersion <= ORT_API_VERSION && kInvalidArgument == ORT_INVALID_ARGUMENT);
static_assert(kRequired == INPUT_OUTPUT_REQUIRED && kOptional == INPUT_OUTPUT_OPTIONAL);
static_assert(kProviderMemory == OrtMemTypeDefault && kHostMemory == OrtMemTypeCPUInput);
#define TYPE(ours, theirs) static_assert(int(Type::ours) == ONNX_TENSOR_ELEMENT_DATA_TYPE_##theirs);
TYPE(kAny, UNDEFINED)
TYPE(kFloat32, FLOAT)
TYPE(kUint8, UINT8)
TYPE(kInt32, INT32)
TYPE(kInt64, INT64)
TYPE(kFloat16, FLOAT16)
TYPE(kBFloat16, BFLOAT16)
