// The few parts of onnxruntime's C API that we use. No wheel ships its headers, so they are
// declared here, and tests/ops/native/api_offsets.cc checks them against the real header.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lowering::ort {

constexpr uint32_t kApiVersion = 24;
constexpr int kInvalidArgument = 2;
constexpr int kRequired = 0, kOptional = 1;
constexpr int kProviderMemory = 0, kHostMemory = -2;

struct Status;
struct Value;
struct KernelInfo;
struct KernelContext;
struct SessionOptions;
struct Domain;
struct CustomOp;
struct MemoryInfo;
struct Allocator;

enum class Type : int {
  kAny = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kInt32 = 6,
  kInt64 = 7,
  kFloat16 = 10,
  kBFloat16 = 16
};

// The API is a table of function pointers that only ever grows. Each row: place, name, signature.
#define LOWERING_ORT_ENTRIES(X)                                                                    \
  X(0, CreateStatus, Status*(int, const char*))                                                    \
  X(2, GetErrorMessage, const char*(const Status*))                                                \
  X(26, CreateCustomOpDomain, Status*(const char*, Domain**))                                      \
  X(27, CustomOpDomain_Add, Status*(Domain*, const CustomOp*))                                     \
  X(28, AddCustomOpDomain, Status*(SessionOptions*, Domain*))                                      \
  X(51, GetTensorMutableData, Status*(const Value*, void**))                                       \
  X(85, KernelInfoGetAttribute_float, Status*(const KernelInfo*, const char*, float*))             \
  X(86, KernelInfoGetAttribute_int64, Status*(const KernelInfo*, const char*, int64_t*))           \
  X(90, KernelContext_GetInput, Status*(const KernelContext*, size_t, const Value**))              \
  X(91, KernelContext_GetOutput, Status*(KernelContext*, size_t, const int64_t*, size_t, Value**)) \
  X(93, ReleaseStatus, void(Status*))                                                              \
  X(274, KernelContext_ParallelFor,                                                                \
    Status*(const KernelContext*, void (*)(void*, size_t), size_t, size_t, void*))                 \
  X(414, GetTensorElementTypeAndShapeDataReference,                                                \
    Status*(const Value*, Type*, const int64_t**, size_t*))

// Those that only the CUDA library calls.
#define LOWERING_ORT_DEVICE_ENTRIES(X)                                             \
  X(76, AllocatorFree, Status*(Allocator*, void*))                                 \
  X(132, ReleaseAllocator, void(Allocator*))                                       \
  X(193, KernelContext_GetGPUComputeStream, Status*(const KernelContext*, void**)) \
  X(194, GetTensorMemoryInfo, Status*(const Value*, const MemoryInfo**))           \
  X(253, KernelContext_GetAllocator,                                               \
    Status*(const KernelContext*, const MemoryInfo*, Allocator**))                 \
  X(277, KernelContext_GetScratchBuffer,                                           \
    Status*(const KernelContext*, const MemoryInfo*, size_t, void**))

struct Api {
#define LOWERING_ENTRY(place, name, ...)                                  \
  template <class... Arguments>                                           \
  auto name(Arguments... arguments) const {                               \
    using Function = __VA_ARGS__;                                         \
    return reinterpret_cast<Function* const*>(this)[place](arguments...); \
  }
  LOWERING_ORT_ENTRIES(LOWERING_ENTRY)
  LOWERING_ORT_DEVICE_ENTRIES(LOWERING_ENTRY)
#undef LOWERING_ENTRY
};

struct ApiBase {
  const Api* (*GetApi)(uint32_t version);
};

struct CustomOp {
  uint32_t version;
  void* CreateKernel;
  const char* (*GetName)(const CustomOp*);
  const char* (*GetExecutionProviderType)(const CustomOp*);
  Type (*GetInputType)(const CustomOp*, size_t);
  size_t (*GetInputTypeCount)(const CustomOp*);
  Type (*GetOutputType)(const CustomOp*, size_t);
  size_t (*GetOutputTypeCount)(const CustomOp*);
  void* KernelCompute;
  void (*KernelDestroy)(void*);
  int (*GetInputCharacteristic)(const CustomOp*, size_t);
  int (*GetOutputCharacteristic)(const CustomOp*, size_t);
  int (*GetInputMemoryType)(const CustomOp*, size_t);
  void* variadic_functions[4];
  Status* (*CreateKernelV2)(const CustomOp*, const Api*, const KernelInfo*, void**);
  Status* (*KernelComputeV2)(void*, KernelContext*);
  void* optional_functions[7];
};

}  // namespace lowering::ort
