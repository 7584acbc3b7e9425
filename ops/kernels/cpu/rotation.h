// An input made ready for rotated panels: balanced, mixed by a Hadamard transform, and rounded to
// bytes with one step for each span.
#pragma once

#include "byte_dots.h"
#include "hadamard.h"
#include "panel_tasks.h"

namespace lowering {
namespace {

constexpr Index kScaleBytes = kPanelWidth * sizeof(BFloat16);

struct RotatedRow {
  int8_t values[kBlockDepth];
  float step;
  int32_t total;  // of the values

  void complete(Index) {}  // a kind of row that holds more works it out here
};

// Adds a tile's integer sums to sums[kRows, kPanelWidth], from `lane` on. `whole(row, vector)`
// gives them for levels in which kZero stands for zero.
template <int kRows, int kVectors, int kZero, class Row, class Whole>
LOWERING_INLINE void add_scaled(float* sums, const Row* rows, const uint8_t* span_scales,
                                Index lane, Whole whole) {
  LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Index at = lane + v * kLanes;
    const Floats scales = load(reinterpret_cast<const BFloat16*>(span_scales) + at);
    LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
      const Floats centered = to_floats(whole(r, v) - kZero * rows[r].total);
      float* sum = sums + r * kPanelWidth + at;
      store(sum, load(sum) + centered * (scales * rows[r].step));
    }
  }
}

// `top` is the peak of x, which `hadamard` has made longer.
template <int kSpan>
LOWERING_INLINE void round_span(const float* x, float top, RotatedRow& row) {
  const float inverse = top > 1e-34f ? 127 / top : 0;
  Floats total{};
  LOWERING_UNROLL for (Index i = 0; i < kSpan; i += kLanes) {
    const Ints rounded = nearest(load(x + i) * inverse);
    store(row.values + i, rounded);
    total += to_floats(rounded);
  }
  row.step = top * (kept_length<kSpan>() / 127);
  const float whole = sum(total);
  row.total = whole >= -127 * kSpan && whole <= 127 * kSpan ? whole : 0;  // NaN rounds to anything
}

template <class Row>
struct RotatedInput {
  Tiling<kByteRows> tiling;
  Row* rows;

  RotatedInput(const LinearProblem<RotatedPanels>& p, const Workers& workers)
      : tiling{p.tokens, p.depth, p.weights[0].span},
        rows(scratch<Row>(Scratch::kShared, tiling.size())) {
    with_span(tiling.block_depth, [&]<int kSpan>() {
      for_each_row(workers, p.tokens, p.depth, [&](Index token) { round<kSpan>(p, token); });
    });
  }

 private:
  template <int kSpan>
  void round(const LinearProblem<RotatedPanels>& p, Index token) const {
    const float *x = p.x + token * p.depth, *scale = p.norm_scale, *balance = p.weights[0].balance;
    // Two short loops, so that the processor can overlap the long chains of neighbouring spans.
    float* rotated = scratch<float>(Scratch::kTask, p.depth + tiling.blocks);
    float *tops = rotated + p.depth, factor = scale ? rms_factor(x, p.depth, p.epsilon) : 1;
    for (Index start = 0; start < p.depth; start += kSpan) {
      Floats values[kSpan / kLanes];
      LOWERING_UNROLL for (int v = 0; v < kSpan / kLanes; ++v) {
        const Index at = start + v * kLanes;
        __builtin_prefetch(x + at + 1024);
        // In rms_norm's order, so that fusing a norm changes no bit.
        values[v] = scale ? load(x + at) * factor * load(scale + at) : load(x + at);
        values[v] *= load(balance + at);
      }
      hadamard(values);
      tops[start / kSpan] = peak(values);
      LOWERING_UNROLL for (int v = 0; v < kSpan / kLanes; ++v) {
        store(rotated + start + v * kLanes, values[v]);
      }
    }
    for (Index span = 0; span < tiling.blocks; ++span) {
      Row& row = rows[tiling.place(token, span)];
      round_span<kSpan>(rotated + span * kSpan, tops[span], row);
      row.complete(kSpan);
    }
  }
};

}  // namespace
}  // namespace lowering
