// The two ways to score queries against a run of up to kPanelWidth cached keys.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

// For many queries: keys[count, head_width] -> panel[head_width rounded up, kPanelWidth], which the
// matrix kernels then multiply. Spare lanes repeat a key.
template <class T>
void keys_to_panel(const T* keys, Index count, Index head_width, float* panel) {
  for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = keys + least(lane + i, count - 1) * head_width;
    for_each_vector(head_width, [&](Index channel, Index n) LOWERING_INLINED {
      Floats square[kLanes];
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + channel, n);
      transpose(square);
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(panel + (channel + i) * kPanelWidth + lane, square[i]);
      }
    });
  }
}

// For a few queries, turning the keys costs more than it saves: scores[kRows, kPanelWidth] are dot
// products with the keys as they lie. Each key fetches one turn of both `upcoming`.
template <int kRows, class T>
LOWERING_APART void score_by_dots(Rows<float> scores, Rows<const float> queries, const T* keys,
                                  Index count, Upcoming next_keys, Upcoming next_values) {
  constexpr int kKeys = kRows <= kTileVectors / 4 ? 4 : 2;
  const Index head_width = queries.stride;
  Floats products[kRows][kPanelWidth];
  for (Index key = 0; key < kPanelWidth; key += kKeys) {
    const T* rows[kKeys];
    LOWERING_UNROLL for (int i = 0; i < kKeys; ++i) {
      rows[i] = keys + least(key + i, count - 1) * head_width;
      next_keys.fetch_lines(key + i), next_values.fetch_lines(key + i);
    }
    Floats tile[kRows][kKeys] = {};
    for_each_vector(head_width, [&](Index channel, Index n) LOWERING_INLINED {
      LOWERING_UNROLL for (int i = 0; i < kKeys; ++i) {
        const Floats right = load(rows[i] + channel, n);
        LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
          tile[r][i] += load(queries[r] + channel, n) * right;
        }
      }
    });
    LOWERING_UNROLL for (int i = 0; i < kRows * kKeys; ++i) {
      products[i / kKeys][key + i % kKeys] = tile[i / kKeys][i % kKeys];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (Index key = 0; key < kPanelWidth; key += kLanes) {
      store(scores[r] + key, sums_of(products[r] + key));
    }
  }
}

}  // namespace
}  // namespace lowering
