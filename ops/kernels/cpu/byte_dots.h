// Dot products of four bytes to a lane: weight codes times rounded activations.
//
// A group's sum is opened, takes up to eight quads, and is closed. `bias` is the sum of the group's
// activations times -2^(bits - 1), which centres unsigned codes.
#pragma once

#include "simd.h"

namespace lowering {
namespace {

template <int kBits>
struct ByteDots {
#if defined(LOWERING_AVX512)
  static constexpr bool kSignedCodes = false, kBiasLast = false;
  static constexpr int kRows = kTileRows;

  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
  }
  static LOWERING_INLINE Ints widen(Ints sums) { return sums; }
#elif defined(LOWERING_AVX2)
  // AVX2 sums pairs of products in 16 bits. A whole group of 4-bit codes fits in those, and
  // unsigned 8-bit codes do not fit at all, so they lend their sign to the activations.
  static constexpr bool kSignedCodes = kBits == 8, kBiasLast = kBits == 4;
  static constexpr int kRows = kBits == 4 ? kTileRows : 4;

  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
    const __m256i w = (__m256i)codes, a = (__m256i)x;
    const __m256i pairs = kSignedCodes
                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w))
                              : _mm256_maddubs_epi16(w, a);
    if (kBits > 4) return add_pair_products(sums, (Ints)pairs, 0x00010001 + Ints{});
    return in_register((Ints)_mm256_add_epi16((__m256i)sums, pairs));
  }
  static LOWERING_INLINE Ints widen(Ints sums) {
    return kBits > 4 ? sums : (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
  }
#else
  static constexpr bool kSignedCodes = kBits == 8, kBiasLast = false;
  static constexpr int kRows = kTileRows;

  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
    const int8x16_t w = (int8x16_t)codes, a = (int8x16_t)x;
#if defined(LOWERING_NEON_DOT)
    return vdotq_s32(sums, w, a);
#else
    const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(w), vget_low_s8(a)));
    return sums + vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(w, a)));
#endif
  }
  static LOWERING_INLINE Ints widen(Ints sums) { return sums; }
#endif

  // Stored codes are unsigned. This makes them what `add` takes.
  static LOWERING_INLINE Ints adapt(Ints codes) {
    return kSignedCodes ? codes ^ static_cast<int32_t>(0x80808080) : codes;
  }
  static LOWERING_INLINE Ints open(int32_t bias) {
    return (kSignedCodes || kBiasLast ? 0 : bias) + Ints{};
  }
  static LOWERING_INLINE Floats close(Ints sums, int32_t bias) {
    return to_floats(widen(sums) + (kBiasLast ? bias : 0));
  }
};

}  // namespace
}  // namespace lowering
