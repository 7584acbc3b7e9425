// Small functions that several kernels share.
#pragma once

#include "simd.h"
#include "workers.h"

namespace lowering {
namespace {

// A token, and the guesses that are checked with it.
constexpr Index kMostStepTokens = 17;

constexpr Index least(Index a, Index b) { return a < b ? a : b; }
constexpr Index most(Index a, Index b) { return a > b ? a : b; }
constexpr Index divide_up(Index whole, Index part) { return (whole + part - 1) / part; }
constexpr Index round_up(Index whole, Index part) { return divide_up(whole, part) * part; }

template <class T>
T* scratch(Scratch kind, Index count) {
  return static_cast<T*>(scratch_bytes(kind, count * sizeof(T)));
}

// Calls work(row) for each row, in tasks that are large enough to be worth another thread.
template <class Work>
void for_each_row(const Workers& workers, Index rows, Index width, Work work) {
  const Index step = divide_up(1 << 14, most(width, 1));
  workers.for_each(divide_up(rows, step), [&](Index task) {
    for (Index row = task * step; row < least(rows, (task + 1) * step); ++row) work(row);
  });
}

template <class From, class To>
LOWERING_INLINE void convert(const From* from, To* to, Index size) {
  for_each_vector(size, [&](Index i, Index n) { store(to + i, load(from + i, n), n); });
}

LOWERING_INLINE float dot(const float* a, const float* b, Index size) {
  // Four sums, so that each addition need not wait for the one before.
  Floats parts[4] = {};
  for (; size >= 4 * kLanes; size -= 4 * kLanes) {
    for (Floats& part : parts) part += load(a) * load(b), a += kLanes, b += kLanes;
  }
  for_each_vector(size, [&](Index i, Index n) { parts[0] += load(a + i, n) * load(b + i, n); });
  return sum(parts[0] + parts[1] + (parts[2] + parts[3]));
}

// So short a memset would be a slow string instruction.
template <Index kCount>
LOWERING_INLINE void clear(float* values) {
  LOWERING_UNROLL for (Index i = 0; i < kCount; i += kLanes) store(opaque(values) + i, Floats{});
}

// The largest magnitude, or NaN if there is one.
template <int kVectors>
LOWERING_INLINE float peak(const Floats (&x)[kVectors]) {
  // As integers, magnitudes keep their order and NaN is the largest.
  auto higher = [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; };
  Floats top{};
  LOWERING_UNROLL for (Floats values : x) top = higher(top, magnitude(values));
  return fold(top, higher);
}

// For judging a rounding: +1 for each value of at least `fine` steps, and -1 for each coarser one.
// Zeros are exact, and have no vote.
LOWERING_INLINE Ints votes(Floats values, Floats in_steps, float fine) {
  return (values != 0.0f) - 2 * (magnitude(in_steps) >= fine);
}

// e^x for x <= 0, to about 2e-7. It is exactly 0 below -87, and NaN stays NaN.
LOWERING_INLINE Floats exp_of_negative(Floats x) {
  // x = n ln 2 + r, with ln 2 in two parts so that the first product is exact.
  const Ints n = nearest(x * 1.44269504f);
  const Floats r = x - to_floats(n) * (355.0f / 512) + to_floats(n) * 2.12194440e-4f;
  Floats series = splat(1.0f / 720);
  for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * r + term;
  const Floats two_to_the_n = (Floats)((n + 127) << 23);
  return x < -87.0f ? Floats{} : series * two_to_the_n;
}

// Only the exponential of a negative number is taken, so nothing overflows.
LOWERING_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(-magnitude(x));
  return (x > 0.0f ? splat(1) : small) / (1.0f + small);
}

// SwiGLU, or GeGLU with the tanh form of GELU, which is also a sigmoid.
LOWERING_INLINE Floats gated_unit(Floats gate, Floats up, bool gelu) {
  return gate * sigmoid(gelu ? gate * (1.59576912f + 0.0713548163f * gate * gate) : gate) * up;
}

// cap * tanh(x / cap)
LOWERING_INLINE Floats soft_cap(Floats x, float cap) {
  const Floats ratio = x * (1 / cap), square = ratio * ratio;
  const Floats small = exp_of_negative(-2.0f * magnitude(ratio));
  const Floats far = (x < 0.0f ? splat(-cap) : splat(cap)) * (1.0f - small) / (1.0f + small);
  // Near zero that difference would cancel, and a series is exact.
  return square < 0.01f ? x * (1.0f + square * (square * (2.0f / 15) - 1.0f / 3)) : far;
}

}  // namespace
}  // namespace lowering
