// Attention of a tile of queries to a span of one head's cached keys, with a running softmax.
//
// A tile's rows are its tokens times the query heads that share the cached head, so each key is
// read once for all of them.
#pragma once

#include "left_side.h"
#include "scores.h"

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

// Where a head's key or value for this column lies in its half of the pool.
Index offset_of(const Cache& cache, Index head, Index column) {
  const Index slot = column % cache.slots, page = cache.pages[slot / cache.page_slots];
  return ((page * cache.heads + head) * cache.page_slots + slot % cache.page_slots) *
         cache.head_width;
}

struct Span {
  const float* queries;              // [tokens * group, head_width], already scaled
  Index first_query, tokens, group;  // the first query's column
  const Cache& cache;
  const int64_t* mask;  // [columns], or null
  Index head, head_width, reach;
  Index begin, end;  // columns
  bool step;         // a token and its guesses, not part of a prompt
};

// Columns that lie together in one page.
template <class T>
struct KeyBlock {
  const T *keys, *values;  // [count, head_width]
  const T* next_keys;
  Index column, count;
};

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
  return rows * kKeyBlock + 2 * LeftSide::floats(rows) +
         most(kKeyBlock, round_up(head_width, kLanes)) * kPanelWidth;
}

template <class T>
void score_block(const Span& s, const KeyBlock<T>& block, const LeftSide& queries, bool rounded,
                 Rows<float> scores, float* panel) {
  const Index rows = s.tokens * s.group, head_width = s.head_width;
  const Index column = block.column, count = block.count;
  for (Index key = 0; key < count; key += kPanelWidth) {
    const Index at = key * head_width;
    const Index first = most(0, column + key - s.first_query) * s.group;  // earlier rows see none
    if (s.step) {
      Upcoming keys{block.keys + at + 8 * head_width, head_width * Index{sizeof(T)}};
      Upcoming values{block.values + at, keys.step};
      for (Index row = first; row < rows; row += kTileRows, keys = values = {}) {
        with_constant<kTileRows>(rows - row, [&]<int kRows>() {
          score_by_dots<kRows>(scores.from(row, key), queries.values.from(row), block.keys + at,
                               count - key, keys, values);
        });
      }
      continue;
    }
    keys_to_panel(block.keys + at, count - key, head_width, panel);
    for (Index row = first; row < rows; ++row) clear<kPanelWidth>(scores[row] + key);
    queries.multiply(rounded, scores.from(0, key), first, panel, head_width,
                     {block.values + at, kPanelWidth * sizeof(T)});
  }
}

void weigh_block(const Span& s, Index column, Index count, Rows<float> scores,
                 const Attended& attended) {
  const Index width = round_up(count, kPanelWidth);
  int32_t real[kKeyBlock], all_real = -(count == width);
  for (Index key = 0; key < count; ++key) {
    all_real &= real[key] = -(!s.mask || s.mask[column + key] != 0);
  }
  for (Index key = count; key < width; ++key) real[key] = 0;
  for (Index token = 0, row = 0; token < s.tokens; ++token) {
    const Index own = s.first_query + token - column, first = own - s.reach + 1;
    for (Index member = 0; member < s.group; ++member, ++row) {
      if (!all_real || first > 0 || own < count) {
        hide(scores[row], width, real, first, own < count ? own : kKeyBlock);
      }
      weigh(scores[row], width, attended, row);
    }
  }
}

template <class T>
void gather_block(const Span& s, const KeyBlock<T>& block, const LeftSide& weights, bool rounded,
                  const Attended& attended, float* panel) {
  const Index rows = s.tokens * s.group, head_width = s.head_width, count = block.count;
  for (Index channel = 0; channel < head_width; channel += kPanelWidth) {
    const Rows<float> sums = attended.values.from(0, channel);
    const Rows<const T> values{block.values + channel, head_width};
    const Upcoming next_keys{block.next_keys + count * channel, kPanelWidth * sizeof(T)};
    if (s.step && channel + kPanelWidth <= head_width) {
      add_float_product(sums, weights.values, rows, values, count, next_keys);
    } else {
      values_to_panel(values.data, count, head_width, head_width - channel, panel);
      weights.multiply(rounded, sums, 0, panel, count, next_keys);
    }
  }
}

template <class T>
void attend(const Span& s, const Attended& attended, float* scratch) {
  const Index rows = s.tokens * s.group;
  const Rows<float> scores{scratch, kKeyBlock};
  const LeftSide queries({s.queries, s.head_width}, rows, scores[rows]);
  const LeftSide weights({scratch, kKeyBlock}, rows, scores[rows] + LeftSide::floats(rows));
  float* panel = scores[rows] + 2 * LeftSide::floats(rows);
  const bool may_round = sizeof(T) == 2 && !s.step && queries.can_round(s.head_width) &&
                         s.begin + kKeyBlock <= s.first_query;
  if (may_round) queries.round<true>(s.head_width);
  std::memset(attended.values.data, 0, rows * attended.values.stride * sizeof(float));
  for (Index row = 0; row < rows; ++row) {
    attended.highest[row] = -__FLT_MAX__;
    attended.total[row] = 0;
  }
  const T *keys = static_cast<T*>(s.cache.keys), *values = static_cast<T*>(s.cache.values);
  Index next = offset_of(s.cache, s.head, s.begin);
  for (Index column = s.begin, count; column < s.end; column += count) {
    const Index left_in_page = s.cache.page_slots - column % s.cache.page_slots, at = next;
    count = least(least(kKeyBlock - column % kKeyBlock, s.end - column), left_in_page);
    next = offset_of(s.cache, s.head, column + count);
    const KeyBlock<T> block{keys + at, values + at, keys + next, column, count};
    const bool rounded = may_round && count == kKeyBlock && column + count <= s.first_query;
    score_block(s, block, queries, rounded, scores, panel);
    weigh_block(s, column, count, scores, attended);
    if (rounded) weights.round<false>(count);  // a weight too small to round matters as little
    gather_block(s, block, weights, rounded, attended, panel);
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
