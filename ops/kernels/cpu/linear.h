// Matrix products and embeddings, straight from float32, float16 or bfloat16 panels.
#pragma once

#include "integer_product.h"

namespace lowering {
namespace {

constexpr Index kMostTaskTokens = 512;
constexpr Index kFetchAhead = 4096;  // bytes

template <class Work>
void with_element_type(const Panels& panels, Work work) {
  if (panels.type == Type::kFloat16) return work(static_cast<const Float16*>(panels.data));
  if (panels.type == Type::kBFloat16) return work(static_cast<const BFloat16*>(panels.data));
  work(static_cast<const float*>(panels.data));
}

// One step of a task: some tokens' values from `start` on, times those rows of one panel.
template <class T>
struct Block {
  Rows<float> sums;
  Rows<const float> x;
  Index first_token, tokens;
  const T* panel;
  Index start, depth;

  void add_in_floats(Index row, Index rows) const {
    const Index ahead = tokens > 3 ? kBlockDepth * kPanelWidth : kFetchAhead / sizeof(T);
    add_float_product(sums.from(row), x.from(row), rows, panel, depth,
                      {panel + ahead, kPanelWidth * sizeof(T)});
  }
};

// A task is one panel and a run of tokens. It goes down the panel a block at a time, so that the
// block stays in the first-level cache while the tokens pass by.
template <class T, class AddBlock>
void multiply(const LinearProblem& p, const T* panels, const Workers& workers, AddBlock add_block) {
  const Index depth = p.weight.depth, panel_count = divide_up(p.weight.rows, kPanelWidth);
  const Index runs = divide_up(p.tokens, kMostTaskTokens);
  const Index run_tokens = divide_up(p.tokens, runs);
  workers.for_each(runs * panel_count, [&](Index task) {
    const Index first = task / panel_count * run_tokens, column = task % panel_count * kPanelWidth;
    const Index tokens = least(run_tokens, p.tokens - first);
    const Rows<float> sums{scratch<float>(Scratch::kTask, tokens * kPanelWidth), kPanelWidth};
    std::memset(sums.data, 0, tokens * kPanelWidth * sizeof(float));
    for (Index start = 0; start < depth; start += kBlockDepth) {
      add_block(Block<T>{sums,
                         {p.x + first * depth + start, depth},
                         first,
                         tokens,
                         panels + column * depth + start * kPanelWidth,
                         start,
                         least(kBlockDepth, depth - start)});
    }
    const Rows<float> output{p.output + first * p.weight.rows + column, p.weight.rows};
    for (Index token = 0; token < tokens; ++token) {
      convert(sums[token], output[token], least(kPanelWidth, p.weight.rows - column));
    }
  });
}

#if defined(LOWERING_HAS_PAIR_PRODUCTS)

// With fewer tokens, rounding the weights costs more than it saves.
constexpr Index kFewestIntegerTokens = 24;

template <class T>
void multiply_in_integers(const LinearProblem& p, const T* panels, const Workers& workers) {
  // Rows and their steps are both [block, token].
  const Index depth = p.weight.depth, count = divide_up(depth, kBlockDepth) * p.tokens;
  IntegerRow* rows = scratch<IntegerRow>(Scratch::kShared, count);
  float* steps = scratch<float>(Scratch::kStaging, count);
  for_each_row(workers, p.tokens, depth, [&](Index token) {
    for (Index start = 0, i = token; start < depth; start += kBlockDepth, i += p.tokens) {
      steps[i] = round_row(p.x + token * depth + start, least(kBlockDepth, depth - start), rows[i]);
    }
  });

  multiply(p, panels, workers, [&](const Block<T>& block) {
    IntegerPanel panel;
    if (!round_panel(block.panel, block.depth, panel)) return block.add_in_floats(0, block.tokens);
    const Index first = block.start / kBlockDepth * p.tokens + block.first_token;
    const Upcoming next_block{block.panel + block.depth * kPanelWidth, kPanelWidth * sizeof(T)};
    for (Index row = 0, fetched = 0; row < block.tokens;) {
      while (fetched * block.tokens < (row + kTileRows) * kBlockDepth) next_block.fetch(fetched++);
      // Tiles end where fitness changes, so a token's result never depends on its neighbours.
      const bool fit = steps[first + row] >= 0;
      Index height = 1;
      while (height < least(kTileRows, block.tokens - row) &&
             (steps[first + row + height] >= 0) == fit) {
        ++height;
      }
      if (fit) {
        with_constant<kTileRows>(height, [&]<int kRows>() {
          add_integer_product<kRows>(block.sums.from(row), rows + first + row, steps + first + row,
                                     panel, block.depth);
        });
      } else {
        block.add_in_floats(row, height);
      }
      row += height;
    }
  });
}

#endif

void linear(const LinearProblem& p, const Workers& workers) {
  if (p.tokens == 0) return;
  with_element_type(p.weight, [&]<class T>(const T* panels) {
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
    // Float32 weights are computed in float32 throughout.
    if constexpr (sizeof(T) < sizeof(float)) {
      if (p.tokens >= kFewestIntegerTokens) return multiply_in_integers(p, panels, workers);
    }
#endif
    multiply(p, panels, workers, [](const Block<T>& b) { b.add_in_floats(0, b.tokens); });
  });
}

void embedding(const EmbeddingProblem& p, const Workers& workers) {
  const Index depth = p.table.depth;
  with_element_type(p.table, [&]<class T>(const T* panels) {
    for_each_row(workers, p.tokens, depth, [&](Index token) {
      const Index lane = p.ids[token] % kPanelWidth;
      const T* row = panels + (p.ids[token] - lane) * depth + lane;
      for_each_vector(depth, [&](Index k, Index n) {
        T gathered[kLanes] = {};
        for (Index i = 0; i < n; ++i) gathered[i] = row[(k + i) * kPanelWidth];
        store(p.output + token * depth + k, load(gathered), n);
      });
    });
  });
}

}  // namespace
}  // namespace lowering
