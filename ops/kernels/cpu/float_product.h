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

// A panel is a pointer to rows of kPanelWidth, or some of the columns of wider Rows.
template <class T>
LOWERING_INLINE T* row_of(T* panel, Index k) {
  return panel + k * kPanelWidth;
}
template <class T>
LOWERING_INLINE T* row_of(Rows<T> panel, Index k) {
  return panel[k];
}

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

// Products join a sum one by one, so it comes out the same however the depth is cut up.
template <int kRows, class Panel>
LOWERING_INLINE void add_tile_product(Rows<float> sums, Rows<const float> left, Panel panel,
                                      Index depth, Upcoming upcoming) {
  constexpr int kVectors = tile_vectors(kRows), kCount = kRows * kVectors;
  LOWERING_NO_UNROLL for (Index column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    auto place = [&](int i) { return sums[i / kVectors] + column + i % kVectors * kLanes; };
    Floats tile[kCount];
    LOWERING_UNROLL for (int i = 0; i < kCount; ++i) tile[i] = load(place(i));
    _Pragma("GCC unroll 4") for (Index k = 0; k < depth; ++k) {
      upcoming.fetch(k);
      const auto* right = row_of(panel, k) + column;
      // The shorter side of the tile is held in registers while the longer one passes by.
      LOWERING_UNROLL for (int i = 0; i < kCount; ++i) {
        const int r = kRows < kVectors ? i % kRows : i / kVectors;
        const int v = kRows < kVectors ? i / kRows : i % kVectors;
        tile[r * kVectors + v] += left[r][k] * load(right + v * kLanes);
      }
    }
    LOWERING_UNROLL for (int i = 0; i < kCount; ++i) store(place(i), tile[i]);
  }
}

template <int kRows, class Panel>
LOWERING_APART void add_one_tile(Rows<float> sums, Rows<const float> left, Panel panel, Index depth,
                                 Upcoming upcoming) {
  add_tile_product<kRows>(sums, left, panel, depth, upcoming);
}

// sums[rows, kPanelWidth] += left[rows, depth] x panel[depth, kPanelWidth]
template <class Panel>
void add_float_product(Rows<float> sums, Rows<const float> left, Index rows, Panel panel,
                       Index depth, Upcoming upcoming) {
  for (Index row = 0; row < rows; row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&]<int kRows>() {
      add_one_tile<kRows>(sums.from(row), left.from(row), panel, depth, upcoming);
    });
  }
}

}  // namespace
}  // namespace lowering
