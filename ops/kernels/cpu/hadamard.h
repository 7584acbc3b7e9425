// The Hadamard transform of a span of values, in registers.
#pragma once

#include "simd.h"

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

// What makes `hadamard` keep a span's length.
template <int kSpan>
LOWERING_INLINE float kept_length() {
  return 1 / __builtin_sqrtf(kSpan & -kSpan);
}

// Mixes each run of the largest power of two that divides the span.
template <int kVectors>
LOWERING_INLINE void hadamard(Floats (&x)[kVectors]) {
  constexpr int kMixed = kVectors & -kVectors;
  LOWERING_UNROLL for (int step = 1; step < kMixed; step *= 2) {
    LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v & step) continue;
      const Floats a = x[v], b = x[v + step];
      x[v] = a + b, x[v + step] = a - b;
    }
  }
  LOWERING_UNROLL for (Floats& values : x) values = mix_lanes(values);
}

}  // namespace
}  // namespace lowering
