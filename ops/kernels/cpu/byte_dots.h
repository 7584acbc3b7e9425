// Dot products of four bytes to a lane: weight codes times rounded activations.
#pragma once

#include "simd.h"

namespace lowering {
namespace {

// A tile of integer sums stays in registers, beside two quads of codes for each of its vectors.
#if defined(LOWERING_AVX512)
constexpr int kByteRows = 8, kByteVectors = 2;
#elif defined(LOWERING_VNNI)
constexpr int kByteRows = 5, kByteVectors = 2;
#elif defined(LOWERING_AVX2)
constexpr int kByteRows = 4, kByteVectors = 2;
#else
constexpr int kByteRows = 4, kByteVectors = 4;
#endif

// A sum takes two quads at a time through `add`, and is then read through `widen`. With 4-bit codes
// it has room for eight quads.
template <int kBits>
struct ByteDots {
#if defined(LOWERING_VNNI)
  static constexpr bool kSignedCodes = false;
  static constexpr bool kSlowerThanPairs = false;

  static LOWERING_INLINE Ints add(Ints sums, Ints w0, Ints x0, Ints w1, Ints x1) {
    return add(add(sums, w0, x0), w1, x1);
  }
  static LOWERING_INLINE Ints add(Ints sums, Ints codes, Ints x) {
#if defined(LOWERING_AVX512)
    return (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)codes, (__m512i)x);
#else
    return (Ints)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)codes, (__m256i)x);
#endif
  }
  static LOWERING_INLINE Ints widen(Ints sums) { return sums; }
#elif defined(__x86_64__)
  // Without VNNI, pairs of products are summed in 16 bits. Those hold eight pairs with 4-bit codes,
  // and two with 6-bit ones. Unsigned 8-bit codes do not fit at all, so they lend their sign to the
  // activations.
  static constexpr bool kSignedCodes = kBits == 8;
  static constexpr bool kSlowerThanPairs = kBits > 4;

  static LOWERING_INLINE Ints add(Ints sums, Ints w0, Ints x0, Ints w1, Ints x1) {
    if constexpr (kSignedCodes) return add_words(add_words(sums, pairs(w0, x0)), pairs(w1, x1));
    const Words both = pairs(w0, x0) + pairs(w1, x1);
    if constexpr (kBits > 4) return add_words(sums, both);
    asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(both));
    return sums;
  }
  static LOWERING_INLINE Ints widen(Ints sums) {
    return kBits > 4 ? sums : add_neighbours((Words)sums);
  }
  static LOWERING_INLINE Ints add_words(Ints sums, Words words) {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(add_neighbours(words)));
    return sums;
  }
#if defined(LOWERING_AVX512)
  static LOWERING_INLINE Words pairs(Ints codes, Ints x) {
    const __m512i w = (__m512i)codes, a = (__m512i)x;
    if constexpr (!kSignedCodes) return (Words)_mm512_maddubs_epi16(w, a);
    const __m512i lent = _mm512_mask_sub_epi8(a, _mm512_movepi8_mask(w), __m512i{}, a);
    return (Words)_mm512_maddubs_epi16(_mm512_abs_epi8(w), lent);
  }
  static LOWERING_INLINE Ints add_neighbours(Words words) {
    return (Ints)_mm512_madd_epi16((__m512i)words, _mm512_set1_epi16(1));
  }
#else
  static LOWERING_INLINE Words pairs(Ints codes, Ints x) {
    const __m256i w = (__m256i)codes, a = (__m256i)x;
    if constexpr (!kSignedCodes) return (Words)_mm256_maddubs_epi16(w, a);
    return (Words)_mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(a, w));
  }
  // The ones are read from memory, as no register is left for them.
  static LOWERING_INLINE Ints add_neighbours(Words words) {
    alignas(32) static constexpr int16_t kOnes[] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(words) : "m"(kOnes));
    return (Ints)words;
  }
#endif
#else
  static constexpr bool kSignedCodes = kBits == 8;
  static constexpr bool kSlowerThanPairs = false;

  static LOWERING_INLINE Ints add(Ints sums, Ints w0, Ints x0, Ints w1, Ints x1) {
    return add(add(sums, w0, x0), w1, x1);
  }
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
  static constexpr int kShift = kSignedCodes ? 128 : 0;
  static LOWERING_INLINE Ints adapt(Ints codes) {
    return kSignedCodes ? codes ^ static_cast<int32_t>(0x80808080) : codes;
  }
};

// The integer sums of kRows tokens, for kVectors * kLanes rows of a matrix.
template <int kBits, int kRows, int kVectors>
class ByteTile {
 public:
  // Adds eight columns. `codes(quad, vector)` gives their two quads, and each token's values lie
  // kStride bytes after the last one's.
  template <Index kStride, class Codes>
  LOWERING_INLINE void add(const int8_t* x, Codes codes) {
    Ints first[kVectors], second[kVectors];
    LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
      first[v] = Dots::adapt(codes(0, v)), second[v] = Dots::adapt(codes(1, v));
    }
#if defined(LOWERING_NEON_I8MM)
    LOWERING_UNROLL for (int r = 0; r < kPairedRows; r += 2) {
      const int8x16_t two = vcombine_s8(vld1_s8(x + r * kStride), vld1_s8(x + (r + 1) * kStride));
      LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Ints low = vzip1q_s32(first[v], second[v]), high = vzip2q_s32(first[v], second[v]);
        sums_[r][v] = vmmlaq_s32(sums_[r][v], two, (int8x16_t)low);
        sums_[r + 1][v] = vmmlaq_s32(sums_[r + 1][v], two, (int8x16_t)high);
      }
    }
#endif
    LOWERING_UNROLL for (int r = kPairedRows; r < kRows; ++r) {
      const Ints x0 = read<int32_t>(x + r * kStride) + Ints{};
      const Ints x1 = read<int32_t>(x + r * kStride + 4) + Ints{};
      LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums_[r][v] = Dots::add(sums_[r][v], first[v], x0, second[v], x1);
      }
    }
    if (kRows > 2) forget_memory();
  }

  LOWERING_INLINE Ints at(int row, int vector) const {
#if defined(LOWERING_NEON_I8MM)
    if (row < kPairedRows) {
      const auto low = (int64x2_t)sums_[row & ~1][vector], high = (int64x2_t)sums_[row | 1][vector];
      return (Ints)(row & 1 ? vzip2q_s64(low, high) : vzip1q_s64(low, high));
    }
#endif
    return Dots::widen(sums_[row][vector]);
  }

 private:
  using Dots = ByteDots<kBits>;
  // i8mm multiplies two tokens by two of the matrix's rows, so a pair's sums are kept in squares.
#if defined(LOWERING_NEON_I8MM)
  static constexpr int kPairedRows = kRows & ~1;
#else
  static constexpr int kPairedRows = 0;
#endif
  Ints sums_[kRows][kVectors] = {};
};

}  // namespace
}  // namespace lowering
