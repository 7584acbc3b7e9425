// Attention of a tile of queries to a span of one head's cached keys, with a running softmax.
//
// A tile's rows are its tokens times the query heads that share the cached head, so each key is
// read once for all of them. Keys and values are laid out as panels, a block at a time, and both
// products are then the matrix kernel's.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

constexpr Index kKeyBlock = 128;

// The softmax so far. Each row's weights are relative to its highest score, and not yet divided.
struct Attended {
  Rows<float> values;  // [rows, head_width rounded up to whole panels]
  float *highest, *total;

  static Index floats(Index rows, Index head_width) {
    return rows * round_up(head_width, kPanelWidth) + round_up(2 * rows, kPanelWidth);
  }
  Attended(float* memory, Index rows, Index head_width)
      : values{memory, round_up(head_width, kPanelWidth)},
        highest(values[rows]),
        total(highest + rows) {}
};

template <class T>
struct Span {
  const float* queries;              // [tokens * group, head_width], already scaled
  Index first_query, tokens, group;  // the first query's column
  const T *keys, *values;            // [slots, head_width]
  const int64_t* mask;               // [columns]
  Index slots, head_width, reach;
  Index begin, end;  // columns
};

// keys[count, head_width] -> panel[head_width rounded up, kPanelWidth]. Spare lanes repeat a key.
template <class T>
void keys_to_panel(const T* keys, Index count, Index head_width, float* panel) {
  for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
    const T* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) rows[i] = keys + least(lane + i, count - 1) * head_width;
    for_each_vector(
        head_width, [&](Index channel, Index n) __attribute__((always_inline)) {
          Floats square[kLanes];
          LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + channel, n);
          transpose(square);
          LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
            store(panel + (channel + i) * kPanelWidth + lane, square[i]);
          }
        });
  }
}

// The first `width` channels of values[count, head_width] -> panel[count, kPanelWidth].
template <class T>
void values_to_panel(const T* values, Index count, Index head_width, Index width, float* panel) {
  if (width < kPanelWidth) std::memset(panel, 0, count * kPanelWidth * sizeof(float));
  for (Index key = 0; key < count; ++key) {
    if (width >= kPanelWidth) {
      convert(values + key * head_width, panel + key * kPanelWidth, kPanelWidth);
    } else {
      convert(values + key * head_width, panel + key * kPanelWidth, width);
    }
  }
}

// Of a block's scores, keep the query's own and those of real tokens from `first` up to it.
LOWERING_INLINE void hide(float* scores, Index width, const int32_t* real, Index first, Index own) {
  const int32_t from = most(first, 0), self = most(-1, least(own, kKeyBlock));
  for (int32_t i = 0; i < width; i += kLanes) {
    const Ints key = lane_numbers() + i;
    const Ints seen = (key == self) | (read<Ints>(real + i) & (key >= from) & (key < self));
    store(scores + i, seen ? load(scores + i) : splat(-__builtin_inff()));
  }
}

// Turns a row's scores into weights, and rescales what it has summed if its highest score rose.
LOWERING_INLINE void weigh(float* scores, Index width, const Attended& attended, Index row) {
  Floats top = splat(attended.highest[row]);
  for (Index i = 0; i < width; i += kLanes) top = larger(load(scores + i), top);
  const float highest = largest(top);
  if (highest > attended.highest[row]) {
    const Floats fade = exp_of_negative(splat(attended.highest[row] - highest));
    float* values = attended.values[row];
    for (Index i = 0; i < attended.values.stride; i += kLanes) {
      store(values + i, load(values + i) * fade);
    }
    attended.total[row] *= fade[0];
    attended.highest[row] = highest;
  }
  Floats total{};
  for (Index i = 0; i < width; i += kLanes) {
    const Floats weights = exp_of_negative(load(scores + i) - highest);
    store(scores + i, weights);
    total += weights;
  }
  attended.total[row] += sum(total);
}

Index attend_scratch_floats(Index rows, Index head_width) {
  return rows * kKeyBlock + most(kKeyBlock, round_up(head_width, kLanes)) * kPanelWidth;
}

template <class T>
void attend(const Span<T>& s, const Attended& attended, float* scratch) {
  const Index rows = s.tokens * s.group, head_width = s.head_width;
  const Rows<float> scores{scratch, kKeyBlock};
  float* panel = scores[rows];
  std::memset(attended.values.data, 0, rows * attended.values.stride * sizeof(float));
  for (Index row = 0; row < rows; ++row) {
    attended.highest[row] = -__FLT_MAX__;
    attended.total[row] = 0;
  }

  for (Index column = s.begin, count; column < s.end; column += count) {
    const Index slot = column % s.slots;
    count = least(least(kKeyBlock - column % kKeyBlock, s.end - column), s.slots - slot);
    const Index width = round_up(count, kPanelWidth);
    const T *keys = s.keys + slot * head_width, *values = s.values + slot * head_width;
    constexpr Index kLine = kPanelWidth * sizeof(T);

    std::memset(scores.data, 0, rows * kKeyBlock * sizeof(float));
    for (Index key = 0; key < count; key += kPanelWidth) {
      keys_to_panel(keys + key * head_width, count - key, head_width, panel);
      const Index row = most(0, column + key - s.first_query) * s.group;  // earlier rows see none
      add_float_product(scores.from(row, key), {s.queries + row * head_width, head_width},
                        rows - row, panel, head_width, {values + key * head_width, kLine});
    }

    int32_t real[kKeyBlock] = {};
    bool all_real = count == width;
    for (Index key = 0; key < count; ++key) {
      real[key] = s.mask[column + key] ? -1 : 0;
      all_real &= real[key] != 0;
    }
    for (Index token = 0, row = 0; token < s.tokens; ++token) {
      const Index own = s.first_query + token - column, first = own - s.reach + 1;
      for (Index member = 0; member < s.group; ++member, ++row) {
        if (!all_real || first > 0 || own < count) {
          hide(scores[row], width, real, first, own < count ? own : kKeyBlock);
        }
        weigh(scores[row], width, attended, row);
      }
    }

    for (Index channel = 0; channel < head_width; channel += kPanelWidth) {
      values_to_panel(values + channel, count, head_width, head_width - channel, panel);
      add_float_product(attended.values.from(0, channel), {scores.data, kKeyBlock}, rows, panel,
                        count, {keys + count * (head_width + channel), kLine});
    }
  }
}

// Joins one row of the `count` spans at `memory`, and divides by the total weight.
void finish_row(float* memory, Index count, Index rows, Index head_width, Index row,
                float* output) {
  auto span = [&](Index i) {
    return Attended(memory + i * Attended::floats(rows, head_width), rows, head_width);
  };
  float highest = -__FLT_MAX__, total = 0;
  for (Index i = 0; i < count; ++i) {
    if (span(i).highest[row] > highest) highest = span(i).highest[row];
  }
  for (Index i = 0; i < count; ++i) {
    float& share = span(i).highest[row];
    share = exp_of_negative(splat(share - highest))[0];
    total += share * span(i).total[row];
  }
  for_each_vector(head_width, [&](Index channel, Index n) {
    Floats joined{};
    for (Index i = 0; i < count; ++i) {
      joined += span(i).highest[row] * load(span(i).values[row] + channel);
    }
    store(output + channel, joined / total, n);
  });
}

}  // namespace
}  // namespace lowering
