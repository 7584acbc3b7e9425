// Reading one block of a quantized panel, in the layout that ops/quantized_panels.py describes.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

constexpr Index kRunDepth = 32, kRunQuads = 8, kLineBytes = 4 * kPanelWidth;
constexpr Index kBlockRuns = kBlockDepth / kRunDepth;

// The codes of a run's quad, for kLanes rows. `lines` points at the first of those rows.
template <int kBits>
LOWERING_INLINE Ints read_quad(const uint8_t* lines, int quad) {
  if constexpr (kBits == 8) return read<Ints>(lines + quad * kLineBytes);
  Ints codes = read<Ints>(lines + quad % 4 * kLineBytes) >> quad / 4 * 4 & 0x0f0f0f0f;
  if constexpr (constexpr int kHigh = kBits - 4; kHigh > 0 && kHigh < 4) {
    const Ints line = read<Ints>(lines + (4 + quad % kHigh) * kLineBytes);
    const int shift = quad / kHigh * kHigh - 4;
    codes |= (shift < 0 ? line << -shift : line >> shift) & 0x10101010 * ((1 << kHigh) - 1);
  }
  return codes;
}

// A weight is scale * (code - 2^(bits - 1)) + offset, with a scale and an offset for each group.
template <int kBits>
struct alignas(64) QuantizedBlock {
  static constexpr Index kGroupDepth = group_depth(kBits), kGroups = kBlockDepth / kGroupDepth;

  float scales[kGroups][kPanelWidth], offsets[kGroups][kPanelWidth];
  const uint8_t* runs[kBlockRuns];
  Index run_count;

  LOWERING_INLINE QuantizedBlock(const QuantizedPanels& weight, Index panel, Index start)
      : run_count(least(kBlockDepth, weight.depth - start) / kRunDepth) {
    const Index span_runs = weight.span / kRunDepth, span_groups = weight.span / kGroupDepth;
    const uint8_t* span =
        weight.data + (panel * weight.depth + start) / weight.span * weight.span_bytes;
    for (Index run = 0, group = 0; run < run_count; span += weight.span_bytes) {
      const uint8_t* codes = span + weight.span_bytes - span_runs * kBits * kLineBytes;
      for (Index i = 0; i < span_runs; ++i) runs[run++] = codes + i * kBits * kLineBytes;
      if (weight.offsets) {
        expand<2>(span, group, span_groups);
      } else {
        expand<1>(span, group, span_groups);
      }
      group += span_groups;
    }
  }

 private:
  static constexpr float kMiddle = 1 << (kBits - 1);

  template <int kTerms>
  LOWERING_INLINE void expand(const uint8_t* span, Index first, Index count) {
    const Float16* shared = reinterpret_cast<const Float16*>(span);
    const int8_t* multipliers = reinterpret_cast<const int8_t*>(shared + kTerms * kPanelWidth);
    for (Index i = 0; i < count; ++i, multipliers += kTerms * kPanelWidth) {
      LOWERING_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
        auto term = [&](Index at) __attribute__((always_inline)) {
          return count > 1 ? load(shared + at) * load(multipliers + at) : load(shared + at);
        };
        const Floats scale = term(lane);
        store(scales[first + i] + lane, scale);
        if constexpr (kTerms == 2) {
          store(offsets[first + i] + lane, term(kPanelWidth + lane) + scale * kMiddle);
        }
      }
    }
  }
};

}  // namespace
}  // namespace lowering
