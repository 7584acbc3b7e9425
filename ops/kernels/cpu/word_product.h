// Many tokens times a span of 8-bit levels, where bytes have no fast product: on x86 without VNNI.
//
// Both sides are widened to 16-bit words. Winograd's identity then halves the multiplications,
// which fewer of the processor's units can do than can add:
//
//   w0 x0 + w1 x1 = (w0 + x1)(w1 + x0) - w0 w1 - x0 x1
//
// The last two terms each belong to one side, so they are summed once and not for every pair.
#pragma once

#include "quantized_layout.h"
#include "rotation.h"

namespace lowering {
namespace {

#if defined(LOWERING_HAS_PAIR_PRODUCTS)

using UnsignedWords = uint16_t __attribute__((vector_size(sizeof(Ints))));
constexpr Index kSpanQuads = kBlockDepth / 4;

// A quad's first and third values share a lane of `evens`, and the others one of `odds`.
struct WordRow : RotatedRow {
  int32_t evens[kSpanQuads], odds[kSpanQuads];
  int32_t own_terms;

  LOWERING_INLINE void complete(Index span) {
    Ints terms{};
    for (int32_t quad = 0, quads = span / 4; quad < quads; quad += kLanes) {
      const auto both = (Words)(read<Ints>(values + 4 * quad) & (lane_numbers() < quads - quad));
      const Ints even = (Ints)((Words)((UnsignedWords)both << 8) >> 8), odd = (Ints)(both >> 8);
      write(evens + quad, even), write(odds + quad, odd);
      terms = add_product(terms, even, odd);
    }
    own_terms = sum(to_floats(terms));  // below 2^24, so this is exact
  }
};

struct alignas(64) WordSpan {
  uint8_t scales[kScaleBytes];
  int32_t own_terms[kPanelWidth];
  int32_t quads[kSpanQuads][2][kPanelWidth];
};

template <int kBits, class Fetch>
LOWERING_INLINE void unpack(const uint8_t* span, Index runs, WordSpan& unpacked, Fetch&& fetch) {
  std::memcpy(unpacked.scales, span, kScaleBytes);
  Ints terms[kPanelVectors] = {};
  for (Index quad = 0; quad < runs * kRunQuads; ++quad) {
    if (quad % kRunQuads == 0) fetch();
    LOWERING_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const auto both = (UnsignedWords)read_quad<kBits>(span + kScaleBytes + 4 * v * kLanes, quad);
      const Ints even = (Ints)(both & 255), odd = (Ints)(both >> 8);
      write(unpacked.quads[quad][0] + v * kLanes, even);
      write(unpacked.quads[quad][1] + v * kLanes, odd);
      terms[v] = add_product(terms[v], even, odd);
    }
  }
  std::memcpy(unpacked.own_terms, terms, sizeof terms);
}

// sums[kRows, kPanelWidth] += rows x span
template <int kRows, int kLevelBits>
LOWERING_APART void add_unpacked(float* sums, const WordRow* rows, const WordSpan& span,
                                 Index runs) {
  LOWERING_NO_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kByteVectors * kLanes) {
    Ints tile[kRows][kByteVectors] = {};
    _Pragma("GCC unroll 4") for (Index quad = 0; quad < runs * kRunQuads; ++quad) {
      Words even[kByteVectors], odd[kByteVectors];
      LOWERING_UNROLL for (int v = 0; v < kByteVectors; ++v) {
        even[v] = read<Words>(span.quads[quad][0] + lane + v * kLanes);
        odd[v] = read<Words>(span.quads[quad][1] + lane + v * kLanes);
      }
      LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
        forget_memory();
        const auto x_even = (Words)(rows[r].evens[quad] + Ints{});
        const auto x_odd = (Words)(rows[r].odds[quad] + Ints{});
        LOWERING_UNROLL for (int v = 0; v < kByteVectors; ++v) {
          tile[r][v] = add_product(tile[r][v], (Ints)(even[v] + x_odd), (Ints)(odd[v] + x_even));
        }
      }
    }
    add_scaled<kRows, kByteVectors, 1 << (kLevelBits - 1)>(
        sums, rows, span.scales, lane, [&](int r, int v) LOWERING_INLINED {
          return tile[r][v] - read<Ints>(span.own_terms + lane + v * kLanes) - rows[r].own_terms;
        });
  }
}

#else
struct WordRow;
struct WordSpan;
#endif

}  // namespace
}  // namespace lowering
