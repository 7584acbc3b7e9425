// Reading a quantized panel, in the layout that ops/cpu/quantized_panels.py describes.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

constexpr Index kRunDepth = 32, kRunQuads = 8, kLineBytes = 4 * kPanelWidth;

template <class Work>
LOWERING_INLINE void with_bits(Index bits, Work work) {
  if (bits == 4) return work.template operator()<4>();
  if (bits == 5) return work.template operator()<5>();
  if (bits == 6) return work.template operator()<6>();
  work.template operator()<8>();
}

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

struct alignas(64) GroupTerms {
  float scales[kPanelWidth], offsets[kPanelWidth];
};

// One group of columns in one panel.
template <int kBits>
class Group {
 public:
  static constexpr Index kDepth = group_depth(kBits), kInRun = kRunDepth / kDepth;

  // `index` counts groups from the start of the matrix, through all its panels.
  LOWERING_INLINE Group(const QuantizedPanels& weight, Index index) : offsets_(weight.offsets) {
    const Index span_groups = weight.span / kDepth, within = index & (span_groups - 1);
    span_ = weight.data + (index >> __builtin_ctzll(span_groups)) * weight.span_bytes;
    const Index terms = kPanelWidth * (1 + offsets_);
    multipliers_ = span_groups > 1 ? span_ + terms * (sizeof(Float16) + within) : nullptr;
    lines =
        span_ + weight.span_bytes - (span_groups / kInRun - within / kInRun) * kBits * kLineBytes;
  }

  const uint8_t* lines;  // of its run

  LOWERING_INLINE Ints operator()(int quad, Index lane) const {
    return read_quad<kBits>(lines + 4 * lane, quad);
  }

  // A weight is scale * (code - shift) + offset.
  LOWERING_INLINE void read_terms(float shift, GroupTerms& terms) const {
    LOWERING_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
      const Floats scale = term(lane);
      store(terms.scales + lane, scale);
      store(terms.offsets + lane, offset(lane, scale, shift));
    }
  }

  // To weights[kDepth, kPanelWidth], for the kLanes rows from `lane` on.
  LOWERING_INLINE void dequantize(int first_quad, Index lane, float* weights) const {
    const Floats scale = term(lane), base = offset(lane, scale, 0);
    LOWERING_UNROLL for (int k = 0; k < kDepth; ++k) {
      const Ints codes = (*this)(first_quad + k / 4, lane) >> 8 * (k % 4) & 255;
      store(weights + k * kPanelWidth + lane, to_floats(codes) * scale + base);
    }
  }

 private:
  static constexpr float kMiddle = 1 << (kBits - 1);

  LOWERING_INLINE Floats term(Index at) const {
    const Floats shared = load(reinterpret_cast<const Float16*>(span_) + at);
    return multipliers_ ? shared * load(reinterpret_cast<const int8_t*>(multipliers_) + at)
                        : shared;
  }

  LOWERING_INLINE Floats offset(Index lane, Floats scale, float shift) const {
    if (!offsets_) return scale * (shift - kMiddle);
    return shift ? term(kPanelWidth + lane) + scale * shift : term(kPanelWidth + lane);
  }

  const uint8_t *span_, *multipliers_;
  bool offsets_;
};

// Calls work(group, number, first_quad) for the groups of one run. `start` is the run's first
// column, and numbers count from the start of its block.
template <int kBits, class Work>
LOWERING_INLINE void for_each_group(const QuantizedPanels& weight, Index panel, Index start,
                                    Work work) {
  using G = Group<kBits>;
  LOWERING_UNROLL for (int part = 0; part < G::kInRun; ++part) {
    const size_t column = start + part * G::kDepth;
    work(G(weight, (panel * weight.depth + column) / G::kDepth), column % kBlockDepth / G::kDepth,
         part * G::kDepth / 4);
  }
}

}  // namespace
}  // namespace lowering
