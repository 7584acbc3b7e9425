// A stand-in for ops/kernels/cuda/device.h, with which the kernels' own source runs on a processor.
// The instructions follow the fragment layouts of NVIDIA's PTX manual.
//
// It is as hostile as CUDA's rules allow. A warp runs as far ahead of the others as barriers let
// it, shared memory starts as NaN, and a copy's target is NaN until the copy is waited for.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)

// Sanitizers are for the kernels. On the emulation's own arithmetic they would only cost time.
#define LOWERING_UNWATCHED __attribute__((no_sanitize("address", "undefined")))

namespace emulation {

struct Place {
  unsigned x;
};

struct alignas(16) Bytes {
  uint64_t halves[2];
};

// Each lane leaves its words. When all have, `combine` turns them in place into the lanes' results.
using Words = uint32_t[10];
void with_warp(Words& words, void (*combine)(Words* lanes));
void run_grid(unsigned blocks, unsigned threads, int shared_bytes, std::function<void()> kernel);
void defer_copy(void* to, Bytes bytes);
void wait_for_copies(size_t pending);
const void* checked_row(const void* row);

}  // namespace emulation

namespace lowering::cuda {

using std::max, std::min;
extern emulation::Place threadIdx, blockIdx;

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  explicit BFloat16(float value) {
    const auto all = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  }
  explicit operator float() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

void __syncthreads();
void* shared_memory();
void close_copy_group();
int multiprocessor_count();

inline void start_copy(void* to, const void* from, bool wanted) {
  emulation::defer_copy(to,
                        wanted ? *static_cast<const emulation::Bytes*>(from) : emulation::Bytes{});
}

template <int kPending>
void wait_for_copies() {
  emulation::wait_for_copies(kPending);
}

inline float __shfl_sync(unsigned, float value, int source) {
  emulation::Words words = {0, std::bit_cast<uint32_t>(value), static_cast<uint32_t>(source) % 32};
  emulation::with_warp(words, [](emulation::Words* lanes) LOWERING_UNWATCHED {
    for (int lane = 0; lane < 32; ++lane) lanes[lane][0] = lanes[lanes[lane][2]][1];
  });
  return std::bit_cast<float>(words[0]);
}

inline float __shfl_xor_sync(unsigned lanes, float value, int step) {
  return __shfl_sync(lanes, value, threadIdx.x ^ step);
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) {
  emulation::Words words;
  std::memcpy(words, emulation::checked_row(row), 16);
  emulation::with_warp(words, [](emulation::Words* lanes) LOWERING_UNWATCHED {
    uint16_t matrices[4][8][8];
    for (int lane = 0; lane < 32; ++lane)
      std::memcpy(matrices[lane / 8][lane % 8], lanes[lane], 16);
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0, r = lane / 4, c = lane % 4 * 2; i < 4; ++i) {
        const auto& x = matrices[i];
        lanes[lane][i] = kTransposed ? x[c][r] | uint32_t{x[c + 1][r]} << 16
                                     : x[r][c] | uint32_t{x[r][c + 1]} << 16;
      }
    }
  });
  std::memcpy(m, words, 16);
}

template <class T>
void multiply_add(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulation::Words words = {0, 0, 0, 0, a[0], a[1], a[2], a[3], b0, b1};
  emulation::with_warp(words, [](emulation::Words* lanes) LOWERING_UNWATCHED {
    float left[16][16], right[16][8], product[16][8] = {};
    for (int lane = 0; lane < 32; ++lane) {
      T held[12];
      std::memcpy(held, lanes[lane] + 4, sizeof held);
      const int group = lane / 4, k = lane % 4 * 2;
      for (int i = 0; i < 8; ++i)
        left[group + i / 2 % 2 * 8][k + i % 2 + i / 4 * 8] = float(held[i]);
      for (int i = 0; i < 4; ++i) right[k + i % 2 + i / 2 * 8][group] = float(held[8 + i]);
    }
    for (int row = 0; row < 16; ++row) {
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < 8; ++column)
          product[row][column] += left[row][k] * right[k][column];
      }
    }
    for (int lane = 0; lane < 32; ++lane) {
      for (int i = 0; i < 4; ++i) {
        lanes[lane][i] =
            std::bit_cast<uint32_t>(product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2]);
      }
    }
  });
  for (int i = 0; i < 4; ++i) c[i] += std::bit_cast<float>(words[i]);
}

template <class T>
uint32_t pack(float low, float high) {
  const T pair[2] = {T(low), T(high)};
  return std::bit_cast<uint32_t>(pair);
}

// Kernels run one after another.
inline void let_next_kernel_start() {}
inline void wait_for_previous_kernel() {}

template <class... Parameters>
const char* queue(void (*kernel)(Parameters...), unsigned blocks, unsigned threads,
                  int shared_bytes, bool, void*, std::type_identity_t<Parameters>... arguments) {
  emulation::run_grid(blocks, threads, shared_bytes, [&] { kernel(arguments...); });
  return nullptr;
}

}  // namespace lowering::cuda
