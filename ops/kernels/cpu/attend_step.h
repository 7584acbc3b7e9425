// Attention for a step's few queries, with a running softmax. Each row is computed by itself, so it
// gets the same bits whichever rows come with it.
#pragma once

#include "key_blocks.h"

namespace lowering {
namespace {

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

// scores[kRows, kPanelWidth] are dot products with the keys as they lie. Each key fetches one turn
// of both `upcoming`.
template <int kRows, class T>
LOWERING_APART void score_by_dots(Rows<float> scores, Rows<const float> queries, const T* keys,
                                  Index count, Upcoming next_keys, Upcoming next_values) {
  constexpr int kKeys = kRows <= kTileVectors / 4 ? 4 : 2;
  const Index head_width = queries.stride;
  Floats products[kRows][kPanelWidth];
  for (Index key = 0; key < kPanelWidth; key += kKeys) {
    const T* rows[kKeys];
    LOWERING_UNROLL for (int i = 0; i < kKeys; ++i) {
      rows[i] = keys + least(key + i, count - 1) * row_size<T>(head_width);
      next_keys.fetch_lines(key + i), next_values.fetch_lines(key + i);
    }
    Floats tile[kRows][kKeys] = {};
    for_each_vector(head_width, [&](Index channel, Index n) LOWERING_INLINED {
      LOWERING_UNROLL for (int i = 0; i < kKeys; ++i) {
        const Floats right = load(rows[i] + channel, n);
        LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
          tile[r][i] += load(queries[r] + channel, n) * right;
        }
      }
    });
    LOWERING_UNROLL for (int i = 0; i < kRows * kKeys; ++i) {
      products[i / kKeys][key + i % kKeys] = tile[i / kKeys][i % kKeys];
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (Index key = 0; key < kPanelWidth; key += kLanes) {
      store(scores[r] + key, sums_of(products[r] + key));
    }
  }
}

// The first `width` channels of `count` values -> panel[count, kPanelWidth].
template <class T>
void values_to_panel(Rows<const T> values, Index count, Index width, float* panel) {
  std::memset(panel, 0, count * kPanelWidth * sizeof(float));
  for (Index key = 0; key < count; ++key) convert(values[key], panel + key * kPanelWidth, width);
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

template <class T>
void score_block(const Span& s, const KeyBlock<T>& block, Rows<const float> queries,
                 Rows<float> scores) {
  for (Index key = 0; key < block.count; key += kPanelWidth) {
    const Index row_size = s.cache.row_size, at = key * row_size;
    const Index first = most(0, block.column + key - s.first_query) * s.group;  // the rest see none
    Upcoming keys{block.keys + at + 8 * row_size, row_size * Index{sizeof(T)}};
    Upcoming values{block.values + at, keys.step};
    for (Index row = first; row < s.rows(); row += kTileRows, keys = values = {}) {
      with_constant<kTileRows>(s.rows() - row, [&]<int kRows>() {
        score_by_dots<kRows>(scores.from(row, key), queries.from(row), block.keys + at,
                             block.count - key, keys, values);
      });
    }
  }
}

// Multiplies each row's scores or weights by the steps of the keys or values that they go with.
template <class T>
void apply_steps(const Span& s, const T* codes, Index count, Rows<float> scores) {
  if constexpr (kHoldsCodes<T>) {
    float steps[kKeyBlock];
    read_steps(codes, count, s.head_width, steps);
    for (Index row = 0; row < s.rows(); ++row) {
      for (Index i = 0; i < count; i += kLanes) {
        store(scores[row] + i, load(scores[row] + i) * load(steps + i));
      }
    }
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
      for (Index i = 0; s.cap && i < width; i += kLanes) {
        store(scores[row] + i, soft_cap(load(scores[row] + i), s.cap));
      }
      if (!all_real || first > 0 || own < count) {
        hide(scores[row], width, real, first, own < count ? own : kKeyBlock);
      }
      weigh(scores[row], width, attended, row);
    }
  }
}

template <class T>
void gather_block(const Span& s, const KeyBlock<T>& block, Rows<const float> weights,
                  const Attended& attended, float* panel) {
  const Index head_width = s.head_width, count = block.count;
  for (Index channel = 0; channel < head_width; channel += kPanelWidth) {
    const Rows<float> sums = attended.values.from(0, channel);
    const Rows<const T> values{block.values + channel, s.cache.row_size};
    const Upcoming next_keys{block.next_keys + count * channel, kPanelWidth * sizeof(T)};
    if (channel + kPanelWidth <= head_width) {
      add_float_product(sums, weights, s.rows(), values, count, next_keys);
    } else {
      values_to_panel(values, count, head_width - channel, panel);
      add_float_product(sums, weights, s.rows(), panel, count, next_keys);
    }
  }
}

template <class T>
void attend_step(const Span& s, const Attended& attended) {
  const Index rows = s.rows(), width = s.head_width;
  float* panel = scratch<float>(Scratch::kTask, kKeyBlock * (kPanelWidth + rows) + rows * width);
  const Rows<float> scores{panel + kKeyBlock * kPanelWidth, kKeyBlock},
      queries{scores[rows], width};
  const float scale = 1 / __builtin_sqrtf(width);
  std::memset(attended.values.data, 0, rows * attended.values.stride * sizeof(float));
  for (Index row = 0; row < rows; ++row) {
    attended.highest[row] = -__FLT_MAX__;
    attended.total[row] = 0;
    const float* query = s.query + s.place(row);
    for_each_vector(
        width, [&](Index i, Index n) { store(queries[row] + i, load(query + i, n) * scale, n); });
  }
  for_each_key_block<T>(s, [&](const KeyBlock<T>& block) {
    score_block(s, block, {queries.data, width}, scores);
    apply_steps(s, block.keys, block.count, scores);
    weigh_block(s, block.column, block.count, scores, attended);
    apply_steps(s, block.values, block.count, scores);
    gather_block(s, block, {scores.data, kKeyBlock}, attended, panel);
  });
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
