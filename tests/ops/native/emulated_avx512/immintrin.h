// The AVX-512 intrinsics that the kernels use, lane by lane. This checks the kernels' 16-lane tiling
// on a processor with only AVX2. It does not check the real instructions.
#pragma once
#pragma GCC system_header

#include_next <immintrin.h>

namespace emulated {

template <class T, int kCount>
struct Lanes {
  T at[kCount];
};

template <class Result, class To, class From, class Vector>
Result convert(Vector values, To (*one)(From)) {
  const auto from = __builtin_bit_cast(Lanes<From, 16>, values);
  Lanes<To, 16> to;
  for (int i = 0; i < 16; ++i) to.at[i] = one(from.at[i]);
  return __builtin_bit_cast(Result, to);
}

template <class A, class B>
__m512i dot(__m512i sums, __m512i a, __m512i b) {
  constexpr int kCount = 64 / sizeof(A);
  auto total = __builtin_bit_cast(Lanes<int, 16>, sums);
  const auto left = __builtin_bit_cast(Lanes<A, kCount>, a);
  const auto right = __builtin_bit_cast(Lanes<B, kCount>, b);
  for (int i = 0; i < kCount; ++i) total.at[i * 16 / kCount] += 1u * left.at[i] * right.at[i];
  return __builtin_bit_cast(__m512i, total);
}

inline __m512i repeat(__m128i part) {
  return __builtin_bit_cast(__m512i, (Lanes<__m128i, 4>{{part, part, part, part}}));
}

inline __m512i shuffle(__m512i table, __m512i places) {
  auto parts = __builtin_bit_cast(Lanes<__m128i, 4>, table);
  const auto chosen = __builtin_bit_cast(Lanes<__m128i, 4>, places);
  for (int i = 0; i < 4; ++i) parts.at[i] = _mm_shuffle_epi8(parts.at[i], chosen.at[i]);
  return __builtin_bit_cast(__m512i, parts);
}

}  // namespace emulated

#define EACH(Result, To, From, values, result) \
  (emulated::convert<Result, To, From>(values, [](From x) -> To { return result; }))
#undef _mm512_cvtps_ph
#undef _mm512_slli_epi32
#define _mm512_cvtph_ps(v) EACH(__m512, float, unsigned short, v, _cvtsh_ss(x))
#define _mm512_cvtps_ph(v, mode) EACH(__m256i, unsigned short, float, v, _cvtss_sh(x, mode))
#define _mm512_cvtps_epi32(v) EACH(__m512i, int, float, v, _mm_cvtss_si32(_mm_set_ss(x)))
#define _mm512_cvtepi32_ps(v) EACH(__m512, float, int, v, x)
#define _mm512_cvtepi8_epi32(v) EACH(__m512i, int, signed char, v, x)
#define _mm512_cvtepu16_epi32(v) EACH(__m512i, int, unsigned short, v, x)
#define _mm512_cvtsepi32_epi8(v) EACH(__m128i, signed char, int, v, x < -128 ? -128 : x > 127 ? 127 : x)
#define _mm512_slli_epi32(v, count) EACH(__m512i, unsigned, unsigned, v, x << count)
#define _mm512_broadcast_i32x4 emulated::repeat
#define _mm512_shuffle_epi8 emulated::shuffle
#define _mm512_dpwssd_epi32 emulated::dot<short, short>
#define _mm512_dpbusd_epi32 emulated::dot<unsigned char, signed char>
