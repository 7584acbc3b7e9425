// Rows of floats times one panel: the inner loop of both the matrix products and attention.
#pragma once

#include "arithmetic.h"

namespace lowering {
namespace {

constexpr int kPanelVectors = kPanelWidth / kLanes;
constexpr Index kBlockDepth = 256;  // the part of a panel that is worked on at a time

// A tile of few rows spans the panel. A tall one has registers for only part of its width.
constexpr int tile_vectors(int rows) {
  return rows * kPanelVectors <= kTileVectors ? kPanelVectors : kTileVectors / kTileRows;
}

// Calls work.template operator()<count>(), for a count from 1 to kMost that is known at run time.
template <int kMost, class Work>
LOWERING_INLINE void with_constant(Index count, Work work) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, work);
  }
  work.template operator()<kMost>();
}

template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {(*this)[row] + column, stride}; }
};

// Memory that is wanted soon. The loop that computes asks for `step` more bytes of it each turn, so
// that waiting for memory overlaps with arithmetic.
struct Upcoming {
  const void* data;
  Index step;

  LOWERING_INLINE void fetch(Index turn) const {
    __builtin_prefetch(static_cast<const char*>(data) + turn * step);
  }
  LOWERING_INLINE void fetch_lines(Index turn) const {
    for (Index line = 0; line < step; line += 64) {
      __builtin_prefetch(static_cast<const char*>(data) + turn * step + line);
    }
  }
};

template <int kRows, class T>
__attribute__((noinline)) void add_tile_product(Rows<float> sums, Rows<const float> left,
                                                const T* panel, Index depth, Upcoming upcoming) {
  constexpr int kVectors = tile_vectors(kRows);
  for (Index column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    Floats tile[kRows][kVectors] = {};
    _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
      upcoming.fetch(k);
      const T* right = panel + k * kPanelWidth + column;
      // The shorter side of the tile is held in registers while the longer one passes by.
      LOWERING_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
        const int r = kRows < kVectors ? i % kRows : i / kVectors;
        const int v = kRows < kVectors ? i / kRows : i % kVectors;
        tile[r][v] += left[r][k] * load(right + v * kLanes);
      }
    }
    LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
      LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
        float* at = sums[r] + column + v * kLanes;
        store(at, load(at) + tile[r][v]);
      }
    }
  }
}

// sums[rows, kPanelWidth] += left[rows, depth] x panel[depth, kPanelWidth]
template <class T>
void add_float_product(Rows<float> sums, Rows<const float> left, Index rows, const T* panel,
                       Index depth, Upcoming upcoming) {
  for (Index row = 0; row < rows; row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&]<int kRows>() {
      add_tile_product<kRows>(sums.from(row), left.from(row), panel, depth, upcoming);
    });
  }
}

}  // namespace
}  // namespace lowering
