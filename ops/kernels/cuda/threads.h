// What every kernel shares: vectors of values, and the choice and launch of a template's instance.
#pragma once

// By the search path, so that the emulation can stand in for it.
#include <device.h>

#include <algorithm>
#include <climits>
#include <cmath>

#include "../call.h"
#include "launchers.h"

namespace lowering::cuda {

constexpr int kWarp = 32, kWarps = 4, kThreads = kWarps * kWarp;
constexpr unsigned kAllLanes = 0xffffffff;

// Loaded and stored by one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  using Value = T;
  static constexpr int kSize = kCount;
  T values[kCount];

  __device__ float operator[](int i) const { return static_cast<float>(values[i]); }
  __device__ void set(int i, float value) { values[i] = static_cast<T>(value); }
};

template <class Number>
__host__ __device__ constexpr Number ceiling(Number count, std::type_identity_t<Number> step) {
  return (count + step - 1) / step;
}

__device__ inline Index thread_index() { return Index{blockIdx.x} * kThreads + threadIdx.x; }

// Each lane gets the result over its run of `lanes` neighbours, a power of two.
__device__ inline float sum_over(int lanes, float value) {
  for (int step = lanes / 2; step; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

__device__ inline float largest_over(int lanes, float value) {
  for (int step = lanes / 2; step; step /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, step));
  }
  return value;
}

__device__ inline float sigmoid(float x) { return 1 / (1 + expf(-x)); }

struct Grid {
  Index threads;  // rounded up to whole blocks
  void* stream;
  int shared_bytes = 0;
  bool early = false;
};

template <class Kernel, class... Arguments>
const char* launch(Kernel kernel, Grid grid, Arguments... arguments) {
  const Index blocks = ceiling(grid.threads, kThreads);
  if (blocks == 0) return nullptr;
  if (blocks > INT_MAX) return "expected fewer than 2 ** 31 blocks of threads";
  return queue(kernel, blocks, kThreads, grid.shared_bytes, grid.early, grid.stream, arguments...);
}

template <class... Pointers>
bool aligned(Pointers... pointers) {
  return (reinterpret_cast<uintptr_t>(pointers) | ...) % 16 == 0;
}

// Calls `run` with a value of the type.
template <class Run>
const char* with_type(int64_t type, Run run) {
  switch (static_cast<Type>(type)) {
    case Type::kFloat32:
      return run(float{});
    case Type::kFloat16:
      return run(Half{});
    case Type::kBFloat16:
      return run(BFloat16{});
    default:
      return "expected float32, float16 or bfloat16";
  }
}

// Calls `run` with a Vector of 16 bytes if rows of `width` divide into them, or else of one value.
template <class Run>
const char* with_vector(int64_t type, Index width, bool is_aligned, Run run) {
  return with_type(type, [&]<class T>(T) {
    constexpr int kCount = 16 / sizeof(T);
    return is_aligned && width % kCount == 0 ? run(Vector<T, kCount>{}) : run(Vector<T, 1>{});
  });
}

}  // namespace lowering::cuda
