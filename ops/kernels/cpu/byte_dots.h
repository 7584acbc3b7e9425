// Dot products of four bytes to a lane: weight codes times rounded activations.
// A sum takes up to eight quads through `add`, and is then read through `widen`.
#pragma once

#include "simd.h"

namespace lowering {
namespace {

template <int kBits>
struct ByteDots {
#if defined(LOWERING_AVX512)
  static constexpr bool kSignedCodes = false;
  static constexpr bool kSlowerThanPairs = false;

  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
  }
  static LOWERING_INLINE Ints widen(Ints sums) { return sums; }
#elif defined(LOWERING_AVX2)
  // AVX2 sums pairs of products in 16 bits. A whole group of 4-bit codes fits in those, and
  // unsigned 8-bit codes do not fit at all, so they lend their sign to the activations.
  static constexpr bool kSignedCodes = kBits == 8;
  static constexpr bool kSlowerThanPairs = kBits > 4;

  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
    if constexpr (kBits == 4) {
      Ints pairs;
      asm volatile("vpmaddubsw %3, %2, %1\n vpaddw %1, %0, %0"
                   : "+x"(sums), "=x"(pairs)
                   : "x"(codes), "x"(x));
      return sums;
    }
    const __m256i w = (__m256i)codes, a = (__m256i)x;
    const __m256i pairs = kSignedCodes
                              ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w))
                              : _mm256_maddubs_epi16(w, a);
    return add_pair_products(sums, (Ints)pairs, 0x00010001 + Ints{});
  }
  static LOWERING_INLINE Ints widen(Ints sums) {
    return kBits > 4 ? sums : (Ints)_mm256_madd_epi16((__m256i)sums, _mm256_set1_epi16(1));
  }
#else
  static constexpr bool kSignedCodes = kBits == 8;
  static constexpr bool kSlowerThanPairs = false;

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

  // Stored codes are unsigned. `add` takes them less kShift, as `adapt` gives them.
  static constexpr float kShift = kSignedCodes ? 128 : 0;
  static LOWERING_INLINE Ints adapt(Ints codes) {
    return kSignedCodes ? codes ^ static_cast<int32_t>(0x80808080) : codes;
  }
};

}  // namespace
}  // namespace lowering
