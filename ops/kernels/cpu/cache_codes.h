// A cache's rows, and their rounding to the bytes that ops/cpu/rounded_attention.py describes.
#pragma once

#include "arithmetic.h"
#include "hadamard.h"

namespace lowering {
namespace {

template <class T>
constexpr bool kHoldsCodes = std::is_same_v<T, int8_t>;

// A row of codes ends with its step's place.
template <class T>
constexpr Index row_size(Index head_width) {
  return head_width + kHoldsCodes<T>;
}

// A place is a float's exponent and the first two bits of its fraction, counted from those of 1.
constexpr int32_t kPlaceShift = 21, kPlaceOfOne = 127 * 4;

LOWERING_INLINE Floats steps_at(Ints places) {
  const Floats steps = (Floats)((places + kPlaceOfOne) << kPlaceShift);
  return places == INT8_MAX ? splat(__builtin_nanf("")) : steps;
}

// The place of the smallest step that is no less than `wanted`.
LOWERING_INLINE int32_t place_of(float wanted) {
  const Index bits = read<int32_t>(&wanted) & INT32_MAX;
  return most(INT8_MIN, least(divide_up(bits, 1 << kPlaceShift) - kPlaceOfOne, INT8_MAX));
}

// The steps of `count` rows. The last one's is repeated to fill a whole vector.
LOWERING_INLINE void read_steps(const int8_t* rows, Index count, Index head_width, float* steps) {
  for_each_vector(count, [&](Index first, Index n) LOWERING_INLINED {
    const int8_t* place = rows + first * (head_width + 1) + head_width;
    Ints places;
    LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
      places[i] = place[least(i, n - 1) * (head_width + 1)];
    }
    store(steps + first, steps_at(places));
  });
}

// Calls use(vectors) with one head's values, mixed if they are a key's or a query's.
template <class Use>
LOWERING_INLINE void with_head(const float* head, Index width, bool mixed, Use use) {
  with_span(width, [&]<int kSpan>() {
    Floats values[kSpan / kLanes];
    std::memcpy(values, head, sizeof values);
    if (mixed) {
      hadamard(values);
      for (Floats& some : values) some *= kept_length<kSpan>();
    }
    use(values);
  });
}

void mix_head(const float* head, float* mixed, Index width) {
  with_head(head, width, true, [&](auto& values) { std::memcpy(mixed, values, sizeof values); });
}

template <class T>
void write_row(const float* head, T* row, Index width, bool is_key) {
  if constexpr (kHoldsCodes<T>) {
    with_head(head, width, is_key, [&](auto& values) {
      const int32_t place = place_of(peak(values) / 127);
      const Floats step = steps_at(place + Ints{});
      for (const Floats& some : values) store(row, nearest(some / step)), row += kLanes;
      *row = place;
    });
  } else {
    convert(head, row, width);
  }
}

// `count` rows -> heads[count, width]
template <class T>
void read_rows(const T* rows, Index count, Index width, float* heads) {
  if constexpr (kHoldsCodes<T>) {
    for (; count > 0; --count, rows += width + 1, heads += width) {
      const Floats step = steps_at(rows[width] + Ints{});
      for (Index i = 0; i < width; i += kLanes) store(heads + i, load(rows + i) * step);
    }
  } else {
    convert(rows, heads, count * width);
  }
}

}  // namespace
}  // namespace lowering
