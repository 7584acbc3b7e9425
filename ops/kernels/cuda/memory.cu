// The device's memory, for a caller that keeps caches there. Each returns null or an error's
// message.
#include <device.h>

#include "../library.h"
#include "launchers.h"

using namespace lowering::cuda;

const char* LoweringCopy(void* to, int64_t to_pitch, const void* from, int64_t from_pitch,
                         int64_t bytes, int64_t rows, void* stream) {
  if (bytes == 0 || rows == 0) return nullptr;
  return message_of(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, bytes, rows,
                                      cudaMemcpyDeviceToDevice, static_cast<cudaStream_t>(stream)));
}

// Why the kernels cannot run on this machine.
LOWERING_EXPORT const char* LoweringCheckDevice() {
  int count = 0;
  if (const char* error = message_of(cudaGetDeviceCount(&count))) return error;
  const bool recent = device_attribute(cudaDevAttrComputeCapabilityMajor) >= 8;
  return recent ? nullptr : "the GPU's compute capability is below 8.0";
}

// The zeros are written on the default stream.
LOWERING_EXPORT const char* LoweringAllocateZeros(void** memory, int64_t bytes) {
  if (const char* error = message_of(cudaMalloc(memory, bytes))) return error;
  return message_of(cudaMemset(*memory, 0, bytes));
}

LOWERING_EXPORT const char* LoweringFree(void* memory) { return message_of(cudaFree(memory)); }

// onnxruntime's streams do not wait for the default one, so its callers must.
LOWERING_EXPORT const char* LoweringWait() { return message_of(cudaStreamSynchronize(nullptr)); }
