// An input made ready for rotated panels: balanced, mixed by a Hadamard transform, and rounded to
// bytes with one step for each span.
#pragma once

#include "byte_dots.h"
#include "panel_tasks.h"

namespace lowering {
namespace {

template <class Work>
LOWERING_INLINE void with_span(Index span, Work work) {
  if (span == 256) return work.template operator()<256>();
  if (span == 192) return work.template operator()<192>();
  if (span == 128) return work.template operator()<128>();
  if (span == 64) return work.template operator()<64>();
  work.template operator()<32>();
}

template <int kStep = kLanes / 2>
LOWERING_INLINE Floats mix_lanes(Floats x) {
  const Floats signs = (lane_numbers() & kStep) != 0 ? splat(-1) : splat(1);
  x = x * signs + shuffle<Butterfly<kStep>::partner>(x, x);
  if constexpr (kStep > 1) return mix_lanes<kStep / 2>(x);
  return x;
}

// Mixes each run of the largest power of two that divides the span. Returns the factor that would
// keep the length as it was.
template <int kVectors>
LOWERING_INLINE float hadamard(Floats (&x)[kVectors]) {
  constexpr int kMixed = kVectors & -kVectors;
  LOWERING_UNROLL for (int step = 1; step < kMixed; step *= 2) {
    LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v & step) continue;
      const Floats a = x[v], b = x[v + step];
      x[v] = a + b, x[v + step] = a - b;
    }
  }
  LOWERING_UNROLL for (Floats& values : x) values = mix_lanes(values);
  return 1 / __builtin_sqrtf(kMixed * kLanes);
}

struct RotatedRow {
  int8_t values[kBlockDepth];
  float step;
  int32_t total;  // of the values
};

// `x` is destroyed, and `factor` multiplies it.
template <int kVectors>
LOWERING_INLINE void rotate_and_round(Floats (&x)[kVectors], float factor, RotatedRow& row) {
  factor *= hadamard(x);
  const float step = peak(x) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  Ints total{};
  LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
    const Ints rounded = nearest(x[v] * inverse);
    store(row.values + v * kLanes, rounded);
    total += rounded << 24 >> 24;  // NaN may round to any integer
  }
  row.step = step * factor;
  row.total = sum(to_floats(total));
}

struct RotatedInput {
  Tiling<kByteRows> tiling;
  RotatedRow* rows;

  RotatedInput(const LinearProblem<RotatedPanels>& p, const Workers& workers)
      : tiling{p.tokens, p.depth, p.weights[0].span},
        rows(scratch<RotatedRow>(Scratch::kShared, tiling.size())) {
    with_span(tiling.block_depth, [&]<int kSpan>() {
      for_each_row(workers, p.tokens, p.depth, [&](Index token) { round<kSpan>(p, token); });
    });
  }

 private:
  template <int kSpan>
  void round(const LinearProblem<RotatedPanels>& p, Index token) const {
    const float *x = p.x + token * p.depth, *scale = p.norm_scale, *balance = p.weights[0].balance;
    const float factor = scale ? rms_factor(x, p.depth, p.epsilon) : 1;
    for (Index span = 0; span < tiling.blocks; ++span) {
      Floats values[kSpan / kLanes];
      LOWERING_UNROLL for (int v = 0; v < kSpan / kLanes; ++v) {
        const Index at = span * kSpan + v * kLanes;
        values[v] = load(x + at) * load(balance + at);
        if (scale) values[v] *= load(scale + at);
      }
      rotate_and_round(values, factor, rows[tiling.place(token, span)]);
    }
  }
};

}  // namespace
}  // namespace lowering
