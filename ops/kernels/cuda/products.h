// A warp's two products: queries by keys, and weights by values. Operands lie in shared memory.
//
// Results have the tensor cores' layout, in every type. Of each 16x8 piece, lane 4r + c holds
// columns 2c and 2c + 1 of row r, and then those of row r + 8.
#pragma once

#include "tiling.h"

namespace lowering::cuda {

template <class Shape>
using Scores = float[Shape::kFragments][Shape::kWarpKeys / 8][4];
template <class Shape>
using Sums = float[Shape::kFragments][Shape::kWidth / 8][4];

template <class Shape, class T>
requires(sizeof(T) == 2) __device__ __forceinline__
    void add_scores(Scores<Shape>& scores, const T* queries, const T* keys) {
  const int lane = threadIdx.x % kWarp;
  queries += lane % 16 * Shape::kPitch + lane / 16 * 8;
  keys += (lane % 8 + lane / 16 * 8) * Shape::kPitch + lane / 8 % 2 * 8;
#pragma unroll
  for (int channel = 0; channel < Shape::kWidth; channel += 16) {
    uint32_t a[Shape::kFragments][4], b[4];
#pragma unroll
    for (int f = 0; f < Shape::kFragments; ++f) {
      load_matrices<false>(a[f], queries + 16 * f * Shape::kPitch + channel);
    }
#pragma unroll
    for (int piece = 0; piece < Shape::kWarpKeys / 8; piece += 2) {
      load_matrices<false>(b, keys + 8 * piece * Shape::kPitch + channel);
#pragma unroll
      for (int f = 0; f < Shape::kFragments; ++f) {
        multiply_add<T>(scores[f][piece], a[f], b[0], b[1]);
        multiply_add<T>(scores[f][piece + 1], a[f], b[2], b[3]);
      }
    }
  }
}

// Two pieces of a result are laid out just as one left operand is, so the weights stay in place.
template <class Shape, class T>
requires(sizeof(T) == 2) __device__ __forceinline__
    void add_values(Sums<Shape>& sums, const Scores<Shape>& weights, const T* values) {
  const int lane = threadIdx.x % kWarp;
  values += lane % 16 * Shape::kPitch + lane / 16 * 8;
#pragma unroll
  for (int piece = 0; piece < Shape::kWarpKeys / 8; piece += 2) {
    uint32_t a[Shape::kFragments][4], b[4];
#pragma unroll
    for (int f = 0; f < Shape::kFragments; ++f) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float(&four)[4] = weights[f][piece + i / 2];
        a[f][i] = pack<T>(four[i % 2 * 2], four[i % 2 * 2 + 1]);
      }
    }
#pragma unroll
    for (int out = 0; out < Shape::kWidth / 8; out += 2) {
      load_matrices<true>(b, values + 8 * piece * Shape::kPitch + 8 * out);
#pragma unroll
      for (int f = 0; f < Shape::kFragments; ++f) {
        multiply_add<T>(sums[f][out], a[f], b[0], b[1]);
        multiply_add<T>(sums[f][out + 1], a[f], b[2], b[3]);
      }
    }
  }
}

// Tensor cores would round float32 to 11 bits, so it is multiplied plainly, in one fragment.
template <class Shape>
__device__ __forceinline__ void add_scores(Scores<Shape>& scores, const float* queries,
                                           const float* keys) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll 4
  for (int channel = 0; channel < Shape::kWidth; ++channel) {
#pragma unroll
    for (int piece = 0; piece < Shape::kWarpKeys / 8; ++piece) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int row = lane / 4 + i / 2 * 8, key = 8 * piece + lane % 4 * 2 + i % 2;
        scores[0][piece][i] +=
            queries[row * Shape::kPitch + channel] * keys[key * Shape::kPitch + channel];
      }
    }
  }
}

template <class Shape>
__device__ __forceinline__ void add_values(Sums<Shape>& sums, const Scores<Shape>& weights,
                                           const float* values) {
  const int lane = threadIdx.x % kWarp;
#pragma unroll 1
  for (int holder = 0; holder < 4; ++holder) {
#pragma unroll
    for (int piece = 0; piece < Shape::kWarpKeys / 8; ++piece) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float weight = __shfl_sync(kAllLanes, weights[0][piece][i], lane / 4 * 4 + holder);
        const float* row = values + (8 * piece + 2 * holder + i % 2) * Shape::kPitch + lane % 4 * 2;
#pragma unroll
        for (int out = 0; out < Shape::kWidth / 8; ++out) {
          sums[0][out][i / 2 * 2] += weight * row[8 * out];
          sums[0][out][i / 2 * 2 + 1] += weight * row[8 * out + 1];
        }
      }
    }
  }
}

}  // namespace lowering::cuda
