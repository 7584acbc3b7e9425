// All that the kernels need of CUDA beyond its language. tests/cuda/emulation has a stand-in for
// this file, with which the same kernels run on a processor.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace lowering::cuda {

using Half = __half;
using BFloat16 = __nv_bfloat16;

__device__ inline void* shared_memory() {
  extern __shared__ __align__(16) unsigned char bytes[];
  return bytes;
}

__device__ inline uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Starts to copy 16 bytes into shared memory, or to write zeros there unless `wanted`.
__device__ inline void start_copy(void* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
}

__device__ inline void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the newest `kPending` of this thread's groups.
template <int kPending>
__device__ void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8x8 matrices of 16-bit values. Lane 8m + r points at row r of matrix m in shared memory, and
// lane 4r + c receives columns 2c and 2c + 1 of row r of each, after any transposition.
template <bool kTransposed>
__device__ void load_matrices(uint32_t (&m)[4], const void* row) {
#define LOWERING_LOAD(variant)                                                               \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                              \
               : "r"(shared_address(row))                                                    \
               : "memory")
  if constexpr (kTransposed) {
    LOWERING_LOAD(".trans");
  } else {
    LOWERING_LOAD("");
  }
#undef LOWERING_LOAD
}

// c (16x8) += a (16x16) times b (16x8), on tensor cores, with each spread over the warp.
template <class T>
__device__ void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define LOWERING_MULTIPLY(type)                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type            \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, Half>) {
    LOWERING_MULTIPLY("f16");
  } else {
    LOWERING_MULTIPLY("bf16");
  }
#undef LOWERING_MULTIPLY
}

template <class T>
__device__ uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// From sm_90 on, a kernel that is launched `early` can start before the one ahead of it has ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

__device__ inline void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

inline const char* message_of(cudaError_t error) {
  return error == cudaSuccess ? nullptr : cudaGetErrorString(error);
}

// Zero if there is no device, which the launch that follows reports.
inline int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  if (cudaGetDevice(&device) == cudaSuccess) cudaDeviceGetAttribute(&value, attribute, device);
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

template <class... Parameters>
const char* queue(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                  int shared_bytes, bool early, void* stream,
                  std::type_identity_t<Parameters>... arguments) {
  if (shared_bytes > 48 << 10) {
    const auto limit = cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (auto error = message_of(cudaFuncSetAttribute(kernel, limit, shared_bytes))) return error;
  }
  cudaLaunchAttribute overlap{};
  overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  overlap.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = blocks;
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = static_cast<cudaStream_t>(stream);
  config.attrs = &overlap;
  // Code that was compiled for an older GPU would not wait, even on a newer one.
  cudaFuncAttributes compiled{};
  config.numAttrs =
      early && cudaFuncGetAttributes(&compiled, kernel) == cudaSuccess && compiled.ptxVersion >= 90;
  return message_of(cudaLaunchKernelEx(&config, kernel, arguments...));
}

}  // namespace lowering::cuda
