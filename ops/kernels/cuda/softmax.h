// A warp's running softmax. Scores are kept in base 2, and a lane has two rows of each fragment.
#pragma once

#include "products.h"

namespace lowering::cuda {

template <class Shape>
struct RunningSoftmax {
  static constexpr int kLaneRows = 2 * Shape::kFragments;
  Sums<Shape> sums = {};
  float largest[kLaneRows];
  float total[kLaneRows] = {};  // of this lane's columns alone

  __device__ __forceinline__ RunningSoftmax() {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) largest[r] = -INFINITY;
  }

  // Which of the warp's rows is this lane's row r.
  __device__ static int row_of(int r) { return 8 * r + threadIdx.x % kWarp / 4; }

  // Turns scores into weights, and shrinks what was summed under a smaller largest score.
  __device__ __forceinline__ void weigh(Scores<Shape>& scores, float scale) {
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const int f = r / 2, pair = r % 2 * 2;
      float top = -INFINITY;
#pragma unroll
      for (auto& piece : scores[f]) top = fmaxf(top, fmaxf(piece[pair], piece[pair + 1]));
      top = fmaxf(largest[r], scale * largest_over(4, top));
      const float from = origin(top), shrink = exp2f(largest[r] - from);
      largest[r] = top;
      total[r] *= shrink;
#pragma unroll
      for (int i = pair; i < pair + 2; ++i) {
#pragma unroll
        for (auto& piece : sums[f]) piece[i] *= shrink;
#pragma unroll
        for (auto& piece : scores[f]) total[r] += piece[i] = exp2f(scale * piece[i] - from);
      }
    }
  }

  // As partial results of the padded width, one for each of the warp's rows.
  __device__ __forceinline__ void store(float* partials) const {
    const int column = threadIdx.x % 4 * 2;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      float* partial = partials + row_of(r) * (Shape::kWidth + 4);
#pragma unroll
      for (int out = 0; out < Shape::kWidth / 8; ++out) {
        partial[8 * out + column] = sums[r / 2][out][r % 2 * 2];
        partial[8 * out + column + 1] = sums[r / 2][out][r % 2 * 2 + 1];
      }
      const float whole = sum_over(4, total[r]);
      if (column == 0) {
        partial[Shape::kWidth + kLargest] = largest[r];
        partial[Shape::kWidth + kTotal] = whole;
      }
    }
  }
};

}  // namespace lowering::cuda
