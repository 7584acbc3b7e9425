// Vectors, and the few operations that differ between instruction sets. All other kernel code is
// written once, on the compiler's vector extensions.
#pragma once

#include <cstring>
#include <utility>

#include "problems.h"

#if defined(__x86_64__)
#include <immintrin.h>
#else
#include <arm_neon.h>
#endif

// For a function, for a lambda, and for a loop that needs every register to itself.
#define LOWERING_INLINE inline __attribute__((always_inline))
#define LOWERING_INLINED __attribute__((always_inline))
#define LOWERING_APART __attribute__((noinline))
#define LOWERING_UNROLL _Pragma("GCC unroll 32")
#define LOWERING_NO_UNROLL _Pragma("GCC unroll 1")

namespace lowering {
namespace {

// A tile of sums stays in registers: up to kTileRows rows, in kTileVectors vectors in all.
#if defined(LOWERING_AVX512)
constexpr int kLanes = 16, kTileRows = 8, kTileVectors = 16;
#elif defined(LOWERING_AVX2)
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 12;
#else
constexpr int kLanes = 4, kTileRows = 6, kTileVectors = 24;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

enum class Float16 : uint16_t {};
enum class BFloat16 : uint16_t {};

template <class To>
LOWERING_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
LOWERING_INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

LOWERING_INLINE Floats load(const float* from) { return read<Floats>(from); }
LOWERING_INLINE void store(float* to, Floats values) { write(to, values); }

// `look_up` replaces each byte, which is below 16, with its entry in a table.
#if defined(LOWERING_AVX512)
LOWERING_INLINE Floats load(const Float16* from) { return _mm512_cvtph_ps(read<__m256i>(from)); }
LOWERING_INLINE Floats load(const BFloat16* from) {
  return (Floats)_mm512_slli_epi32(_mm512_cvtepu16_epi32(read<__m256i>(from)), 16);
}
LOWERING_INLINE void store(Float16* to, Floats values) {
  write(to, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
LOWERING_INLINE Ints nearest(Floats values) { return (Ints)_mm512_cvtps_epi32(values); }
LOWERING_INLINE Floats load(const int8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(read<__m128i>(from)));
}
LOWERING_INLINE void store(int8_t* to, Ints values) {
  write(to, _mm512_cvtsepi32_epi8((__m512i)values));
}
LOWERING_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  return (Ints)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(read<__m128i>(table)), (__m512i)nibbles);
}
#elif defined(LOWERING_AVX2)
LOWERING_INLINE Floats load(const Float16* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
LOWERING_INLINE Floats load(const BFloat16* from) {
  return (Floats)_mm256_slli_epi32(_mm256_cvtepu16_epi32(read<__m128i>(from)), 16);
}
LOWERING_INLINE void store(Float16* to, Floats values) {
  write(to, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
LOWERING_INLINE Ints nearest(Floats values) { return (Ints)_mm256_cvtps_epi32(values); }
LOWERING_INLINE Floats load(const int8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
}
LOWERING_INLINE void store(int8_t* to, Ints values) {
  const __m256i all = (__m256i)values;
  const __m128i words =
      _mm_packs_epi32(_mm256_castsi256_si128(all), _mm256_extracti128_si256(all, 1));
  write(to, _mm_cvtsi128_si64(_mm_packs_epi16(words, words)));
}
LOWERING_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(table));
  return (Ints)_mm256_shuffle_epi8(twice, (__m256i)nibbles);
}
#else
LOWERING_INLINE Floats load(const Float16* from) { return vcvt_f32_f16(read<float16x4_t>(from)); }
LOWERING_INLINE Floats load(const BFloat16* from) {
  return (Floats)vshll_n_u16(read<uint16x4_t>(from), 16);
}
LOWERING_INLINE void store(Float16* to, Floats values) { write(to, vcvt_f16_f32(values)); }
LOWERING_INLINE Ints nearest(Floats values) { return vcvtnq_s32_f32(values); }
LOWERING_INLINE Floats load(const int8_t* from) {
  return vcvtq_f32_s32(vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(read<uint32_t>(from))))));
}
LOWERING_INLINE void store(int8_t* to, Ints values) {
  const int16x4_t words = vqmovn_s32(values);
  write(to, vget_lane_s32(vreinterpret_s32_s8(vqmovn_s16(vcombine_s16(words, words))), 0));
}
LOWERING_INLINE Ints look_up(const uint8_t* table, Ints nibbles) {
  return (Ints)vqtbl1q_u8(read<uint8x16_t>(table), (uint8x16_t)nibbles);
}
#endif

// x86 multiplies 16-bit integers up to twice as fast as floats, two to a lane.
#if defined(__x86_64__)
#define LOWERING_HAS_PAIR_PRODUCTS
constexpr bool kHasPairProducts = true;

LOWERING_INLINE Ints add_product(Ints sums, Ints a, Ints b) {
#if defined(LOWERING_VNNI) && defined(LOWERING_AVX512)
  return (Ints)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#elif defined(LOWERING_VNNI)
  return (Ints)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
#else
  // In assembly, because compilers regroup a chain of integer sums and then run out of registers.
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0"
               : "+v"(sums), "=v"(products)
               : "v"(a), "v"(b));
  return sums;
#endif
}
#else
constexpr bool kHasPairProducts = false;
#endif

LOWERING_INLINE Floats add_product(Floats sums, Floats a, Floats b) { return sums + a * b; }

// Asks for memory that is wanted later, in the second-level cache.
LOWERING_INLINE void fetch_far(const char* from, Index bytes) {
  for (Index line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, 2);
}

// Stops the compiler from carrying loaded values across this point, for which it has no registers.
LOWERING_INLINE void forget_memory() { asm volatile("" ::: "memory"); }

// Makes the compiler address memory from this one pointer, not from a register for each offset.
template <class T>
LOWERING_INLINE T* opaque(T* pointer) {
  asm volatile("" : "+r"(pointer));
  return pointer;
}

// Subtracting zero changes no value, not even a negative zero, so this is a plain broadcast.
LOWERING_INLINE Floats splat(float value) { return value - Floats{}; }
LOWERING_INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }
LOWERING_INLINE Floats magnitude(Floats values) { return (Floats)((Ints)values & 0x7fffffff); }

// The first `count` values, and zeros after them.
template <class T>
LOWERING_INLINE Floats load(const T* from, Index count) {
  if (count >= kLanes) return load(from);
  T padded[kLanes] = {};
  std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
LOWERING_INLINE void store(T* to, Floats values, Index count) {
  if (count >= kLanes) return store(to, values);
  T padded[kLanes];
  store(padded, values);
  std::memcpy(to, padded, count * sizeof(T));
}

// Calls step(offset, count) along `size` values. The count is a constant until the tail.
template <class Step>
LOWERING_INLINE void for_each_vector(Index size, Step step) {
  Index offset = 0;
  for (; offset + kLanes <= size; offset += kLanes) step(offset, Index{kLanes});
  if (offset < size) step(offset, size - offset);
}

// Lane i of the result is lane kPick(i) of a followed by b.
template <auto kPick>
LOWERING_INLINE Floats shuffle(Floats a, Floats b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#if defined(__clang__)
    return __builtin_shufflevector(a, b, kPick(kLane)...);
#else
    return __builtin_shuffle(a, b, Ints{kPick(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes>());
}

template <int kStep>
struct Butterfly {
  static constexpr int partner(int i) { return i ^ kStep; }
  static constexpr int low(int i) { return i & kStep ? kLanes + i - kStep : i; }
  static constexpr int high(int i) { return i & kStep ? kLanes + i : i + kStep; }
};

template <int kStep = kLanes / 2, class Combine>
LOWERING_INLINE float fold(Floats values, Combine combine) {
  values = combine(values, shuffle<Butterfly<kStep>::partner>(values, values));
  if constexpr (kStep > 1) return fold<kStep / 2>(values, combine);
  return values[0];
}

LOWERING_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
LOWERING_INLINE float largest(Floats values) {
  return fold(values, [](Floats a, Floats b) { return larger(a, b); });
}
LOWERING_INLINE float sum(Floats values) {
  return fold(values, [](Floats a, Floats b) { return a + b; });
}

template <int kStep = kLanes / 2>
LOWERING_INLINE void transpose(Floats (&rows)[kLanes]) {
  LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & kStep) continue;
    const Floats a = rows[i], b = rows[i + kStep];
    rows[i] = shuffle<Butterfly<kStep>::low>(a, b);
    rows[i + kStep] = shuffle<Butterfly<kStep>::high>(a, b);
  }
  if constexpr (kStep > 1) transpose<kStep / 2>(rows);
}

// Lane i is the sum of vectors[i], for kLanes vectors.
template <int kStep = 1>
LOWERING_INLINE Floats sums_of(const Floats* vectors) {
  if constexpr (kStep == kLanes) {
    return *vectors;
  } else {
    constexpr int kHalf = kLanes / 2 / kStep;
    const Floats a = sums_of<2 * kStep>(vectors), b = sums_of<2 * kStep>(vectors + kHalf);
    return shuffle<Butterfly<kHalf>::low>(a, b) + shuffle<Butterfly<kHalf>::high>(a, b);
  }
}

LOWERING_INLINE Ints lane_numbers() {
  Ints numbers{};
  LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) numbers[i] = i;
  return numbers;
}

}  // namespace
}  // namespace lowering
