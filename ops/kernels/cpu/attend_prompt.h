// Attention for a prompt's many queries, with a running softmax.
//
// Queries lie along the lanes, in panels, so the softmax needs no sum across a vector and the cache
// is never transposed. On x86, unless the cache is float32, both products go through 16-bit
// integers. Values do so only in blocks that lie before a whole panel, so that their steps depend
// on no later token.
#pragma once

#include "key_blocks.h"
#include "prompt_rounding.h"

namespace lowering {
namespace {

// A panel of queries, and their softmax so far. Sums are relative to each lane's highest score.
struct alignas(64) QueryPanel {
  float highest[kPanelWidth], total[kPanelWidth], steps[kPanelWidth];
  int32_t own[kPanelWidth];  // each query's column
  float *queries, *sums;     // each [head_width, kPanelWidth]
  int32_t* pairs;            // the queries, rounded
  float longest;
};

// What a block's weights are multiplied by, and what the sums before it are.
struct alignas(64) Shares {
  float block[kPanelWidth], earlier[kPanelWidth];
};

// A matrix whose elements are each multiplied by a whole vector.
template <class T>
struct Strided {
  const T* data;
  Index row_step, depth_step;
};

// Calls finish(row, lane, sums) for left[rows, depth] x panel[depth, kPanelWidth].
template <class T, class Finish>
LOWERING_INLINE void multiply(Strided<T> left, Index rows, const T* panel, Index depth,
                              Finish finish) {
  using Vector = std::conditional_t<std::is_same_v<T, float>, Floats, Ints>;
  constexpr int kVectors = kTileVectors / kTileRows;
  for (Index row = 0; row < rows; row += kTileRows) {
    with_constant<kTileRows>(rows - row, [&]<int kRows>() LOWERING_INLINED {
      LOWERING_NO_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
        Vector tile[kRows][kVectors] = {};
        const T *x = left.data + row * left.row_step, *right = panel + lane;
        _Pragma("GCC unroll 2") for (Index k = 0; k < depth; ++k) {
          LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
            LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
              tile[r][v] = add_product(tile[r][v], x[r * left.row_step] - Vector{},
                                       read<Vector>(right + v * kLanes));
            }
          }
          x += left.depth_step, right += kPanelWidth;
        }
        LOWERING_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
          const Vector sums = tile[i / kVectors][i % kVectors];
          finish(row + i / kVectors, lane + i % kVectors * kLanes,
                 __builtin_convertvector(sums, Floats));
        }
      }
    });
  }
}

template <class T, class Step>
LOWERING_APART void score(Rows<const T> keys, Index count, const T* queries, Index depth,
                          float* scores, Step step) {
  multiply<T>({keys.data, keys.stride, 1}, count, queries, depth,
              [=](Index key, Index lane, Floats sums)
                  LOWERING_INLINED { store(scores + key * kPanelWidth + lane, sums * step(key)); });
}

template <class T, class Step>
LOWERING_APART void gather(Rows<const T> values, Index head_width, const T* weights, Index depth,
                           const Shares shares, float* sums, Step step) {
  multiply<T>({values.data, 1, values.stride}, head_width, weights, depth,
              [&](Index channel, Index lane, Floats added) LOWERING_INLINED {
                float* sum = sums + channel * kPanelWidth + lane;
                const Floats share = load(shares.block + lane) * step(channel);
                store(sum, load(sum) * load(shares.earlier + lane) + added * share);
              });
}

// The scores lack a factor for each lane, unless `factors` is null. They are given it.
LOWERING_APART void cap_scores(float* scores, Index count, const float* factors, float cap) {
  for (Index at = 0; at < count * kPanelWidth; at += kLanes) {
    const Floats factor = factors ? load(factors + at % kPanelWidth) : splat(1);
    store(scores + at, soft_cap(load(scores + at) * factor, cap));
  }
}

// Keeps each query's own score, and those of the real tokens before it that are in its reach.
void hide(const Span& s, const QueryPanel& panel, Index column, Index count, float* scores) {
  const bool whole =
      column + count <= panel.own[0] && column > panel.own[kPanelWidth - 1] - s.reach;
  for (Index key = 0; key < count; ++key) {
    const bool real = !s.mask || s.mask[column + key] != 0;
    if (whole && real) continue;
    const int32_t reach = real ? least(s.reach, INT32_MAX) : 1;
    for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
      const Ints age = read<Ints>(panel.own + lane) - static_cast<int32_t>(column + key);
      float* score = scores + key * kPanelWidth + lane;
      store(score, (age >= 0) & (age < reach) ? load(score) : splat(-__builtin_inff()));
    }
  }
}

// Turns a block's scores into weights in place, which are pairs of integers if kRounded. The scores
// still lack a factor for each lane.
template <bool kRounded>
LOWERING_APART Shares weigh(float* scores, Index count, const float* factors, QueryPanel& panel) {
  Shares shares;
  Floats tops[kPanelVectors];
  for (Floats& top : tops) top = splat(-__builtin_inff());
  for (Index key = 0; key < count; ++key) {
    LOWERING_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      tops[v] = larger(load(scores + key * kPanelWidth + v * kLanes), tops[v]);
    }
  }
  for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
    const Floats factor = factors ? load(factors + lane) : splat(1);
    const Floats top = larger(tops[lane / kLanes] * factor, splat(-__FLT_MAX__ / 2));
    Floats total{};
    if constexpr (kRounded) {
      total = round_weights(scores + lane, factor, top);
    } else {
      for (float* at = scores + lane; at < scores + count * kPanelWidth; at += kPanelWidth) {
        const Floats weights = exp_of_negative(load(at) * factor - top);
        store(at, weights);
        total += weights;
      }
    }
    const Floats before = load(panel.highest + lane), highest = larger(top, before);
    const Floats earlier = exp_of_negative(before - highest);
    const Floats block = exp_of_negative(top - highest) * (kRounded ? 1 / kTopWeight : 1);
    store(panel.highest + lane, highest);
    store(panel.total + lane, load(panel.total + lane) * earlier + total * block);
    store(shares.block + lane, block), store(shares.earlier + lane, earlier);
  }
  return shares;
}

// Starts the panel of the rows from `first` on. Spare lanes repeat the last row.
void start(QueryPanel& panel, const Span& s, Index first) {
  const float scale = 1 / __builtin_sqrtf(s.head_width);
  for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
    const float* rows[kLanes];
    for (int i = 0; i < kLanes; ++i) {
      const Index row = least(first + lane + i, s.rows() - 1);
      rows[i] = s.query + s.place(row);
      panel.own[lane + i] = s.first_query + row / s.group;
    }
    store(panel.highest + lane, splat(-__FLT_MAX__ / 2)), store(panel.total + lane, Floats{});
    for_each_vector(s.head_width, [&](Index channel, Index n) LOWERING_INLINED {
      Floats square[kLanes];
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = load(rows[i] + channel, n);
      transpose(square);
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
        store(panel.queries + (channel + i) * kPanelWidth + lane, square[i] * scale);
        store(panel.sums + (channel + i) * kPanelWidth + lane, Floats{});
      }
    });
  }
}

void write_rows(const QueryPanel& panel, const Span& s, Index first, float* output) {
  for (Index lane = 0; lane < least(kPanelWidth, s.rows() - first); lane += kLanes) {
    const Floats inverse = 1.0f / load(panel.total + lane);
    const Index count = least(kLanes, s.rows() - first - lane);
    float* rows[kLanes];
    for (int i = 0; i < count; ++i) rows[i] = output + s.place(first + lane + i);
    for_each_vector(s.head_width, [&](Index channel, Index n) LOWERING_INLINED {
      Floats square[kLanes];
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = load(panel.sums + (channel + i) * kPanelWidth + lane) * inverse;
      }
      transpose(square);
      for (int i = 0; i < count; ++i) store(rows[i] + channel, square[i], n);
    });
  }
}

// `rounded` is null if the block goes through floats alone.
void attend_block(const Span& s, const KeyBlock<float>& block,
                  [[maybe_unused]] const RoundedBlock* rounded, QueryPanel& panel, float* scores) {
  const Index width = s.head_width, last = panel.own[kPanelWidth - 1];
  const Index count = least(block.count, last + 1 - block.column);
  if (count <= 0 || block.column + count <= panel.own[0] + 1 - s.reach) return;
  auto one = [](Index) { return 1.0f; };
  const float* factors = nullptr;
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  if (rounded && rounded->longest_key * panel.longest < kMostLengthProduct) {
    factors = panel.steps;
    score<int32_t>({rounded->keys, pair_count(width)}, count, panel.pairs, pair_count(width),
                   scores, [steps = rounded->key_steps](Index key) { return steps[key]; });
  }
#endif
  const bool in_pairs = factors;
  if (!in_pairs) score<float>({block.keys, width}, count, panel.queries, width, scores, one);
  if (s.cap) cap_scores(scores, count, std::exchange(factors, nullptr), s.cap);
  hide(s, panel, block.column, count, scores);
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  if (in_pairs && count == kKeyBlock && block.column + count <= panel.own[0]) {
    const Shares shares = weigh<true>(scores, count, factors, panel);
    return gather<int32_t>({rounded->values, round_up(width, kLanes)}, width,
                           reinterpret_cast<int32_t*>(scores), count / 2, shares, panel.sums,
                           [steps = rounded->value_steps](Index i) { return steps[i]; });
  }
#endif
  const Shares shares = weigh<false>(scores, count, factors, panel);
  gather<float>({block.values, width}, width, scores, count, shares, panel.sums, one);
}

template <class T>
void attend_prompt(const Span& s, float* output) {
  constexpr bool kRounded = kHasPairProducts && sizeof(T) <= 2;
  const Index count = divide_up(s.rows(), kPanelWidth), width = round_up(s.head_width, 2 * kLanes);
  QueryPanel* panels = scratch<QueryPanel>(Scratch::kPrepared, count);
  const Index panel_floats = width * kPanelWidth, block_floats = width * kKeyBlock;
  float* memory = scratch<float>(
      Scratch::kTask, kKeyBlock * kPanelWidth + 4 * block_floats + count * 3 * panel_floats);
  auto take = [&](Index floats) { return std::exchange(memory, memory + floats); };
  auto take_pairs = [&](Index floats) { return reinterpret_cast<int32_t*>(take(floats / 2)); };
  float *scores = take(kKeyBlock * kPanelWidth), *keys = take(block_floats),
        *values = take(block_floats);
  RoundedBlock rounded{take_pairs(block_floats), take_pairs(block_floats), take(kKeyBlock),
                       take(width)};
  for (Index i = 0; i < count; ++i) {
    QueryPanel& panel = panels[i];
    panel.queries = take(panel_floats), panel.sums = take(panel_floats);
    panel.pairs = take_pairs(panel_floats);
    start(panel, s, i * kPanelWidth);
    if constexpr (kRounded) {
      panel.longest = round_queries(panel.queries, s.head_width, panel.pairs, panel.steps);
    }
  }

  for_each_key_block<T>(s, [&](const KeyBlock<T>& stored) {
    read_rows(stored.keys, stored.count, s.head_width, keys);
    read_rows(stored.values, stored.count, s.head_width, values);
    const KeyBlock<float> block{keys, values, nullptr, nullptr, stored.column, stored.count};
    if constexpr (kRounded) rounded.fill(block, s.head_width);
    const Index share = round_up(divide_up(kKeyBlock * s.cache.row_size * sizeof(T), count), 64);
    for (Index i = 0; i < count; ++i) {
      for (const T* next : {stored.next_keys, stored.next_values}) {
        fetch_far(reinterpret_cast<const char*>(next) + i * share, share);
      }
      attend_block(s, block, kRounded ? &rounded : nullptr, panels[i], scores);
    }
  });
  for (Index i = 0; i < count; ++i) write_rows(panels[i], s, i * kPanelWidth, output);
}

}  // namespace
}  // namespace lowering
