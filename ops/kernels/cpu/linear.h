// Matrix products and embeddings, straight from float32, float16 or bfloat16 panels.
#pragma once

#include "pair_product.h"
#include "panel_tasks.h"

namespace lowering {
namespace {

template <class Work>
void with_element_type(const Panels& panels, Work work) {
  if (panels.type == Type::kFloat16) return work.template operator()<Float16>();
  if (panels.type == Type::kBFloat16) return work.template operator()<BFloat16>();
  work.template operator()<float>();
}

template <class T>
const T* weights_at(const Panels& panels, Index panel, Index start) {
  return static_cast<const T*>(panels.data) + (panel * panels.depth + start) * kPanelWidth;
}

// Adds `rows` of the block's tokens, from `row` on.
template <class T>
void add_in_floats(const LinearProblem<Panels>& p, const Block& block, Index row, Index rows) {
  const T* panel = weights_at<T>(p.weight, block.panel, block.start);
  const Rows<const float> x{p.x + block.start, p.weight.depth};
  const Index ahead = block.tokens > 3 ? kBlockDepth * kPanelWidth : kFetchAhead / sizeof(T);
  add_float_product(block.sums.from(row), x.from(block.first_token + row), rows, panel, block.depth,
                    {panel + ahead, kPanelWidth * sizeof(T)});
}

#if defined(LOWERING_HAS_PAIR_PRODUCTS)

// With fewer tokens, rounding the weights costs more than it saves.
constexpr Index kFewestPairTokens = 24;

template <class T>
void multiply_in_pairs(const LinearProblem<Panels>& p, const Workers& workers) {
  const Index count = divide_up(p.weight.depth, kBlockDepth) * p.tokens;
  PairRow* all_rows = scratch<PairRow>(Scratch::kShared, count);
  float* all_steps = scratch<float>(Scratch::kStaging, count);
  round_blocks(p, workers, [&](const float* x, Index depth, Index i) {
    all_steps[i] = round_row(x, depth, all_rows[i]);
  });

  multiply(p, workers, [&](const Block& block) {
    const T* stored = weights_at<T>(p.weight, block.panel, block.start);
    PairPanel panel;
    if (!round_panel(stored, block.depth, panel))
      return add_in_floats<T>(p, block, 0, block.tokens);
    const Index first = block.start / kBlockDepth * p.tokens + block.first_token;
    const float* steps = all_steps + first;
    const Upcoming next_block{stored + block.depth * kPanelWidth, kPanelWidth * sizeof(T)};
    for (Index row = 0, height, fetched = 0; row < block.tokens; row += height) {
      while (fetched * block.tokens < (row + kTileRows) * kBlockDepth) next_block.fetch(fetched++);
      // Tiles end where fitness changes, so a token's result never depends on its neighbours.
      const bool fit = steps[row] >= 0;
      const Index room = least(kTileRows, block.tokens - row);
      for (height = 1; height < room && (steps[row + height] >= 0) == fit;) ++height;
      if (!fit) {
        add_in_floats<T>(p, block, row, height);
        continue;
      }
      with_constant<kTileRows>(height, [&]<int kRows>() {
        add_pair_product<kRows>(block.sums.from(row), all_rows + first + row, steps + row, panel,
                                block.depth);
      });
    }
  });
}

#endif

void linear(const LinearProblem<Panels>& p, const Workers& workers) {
  if (p.tokens == 0) return;
  with_element_type(p.weight, [&]<class T>() {
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
    // Float32 weights are computed in float32 throughout.
    if constexpr (sizeof(T) < sizeof(float)) {
      if (p.tokens >= kFewestPairTokens) return multiply_in_pairs<T>(p, workers);
    }
#endif
    multiply(p, workers, [&](const Block& block) { add_in_floats<T>(p, block, 0, block.tokens); });
  });
}

void embedding(const EmbeddingProblem<Panels>& p, const Workers& workers) {
  const Index depth = p.table.depth;
  with_element_type(p.table, [&]<class T>() {
    for_each_row(workers, p.tokens, depth, [&](Index token) {
      const Index id = p.ids[token];
      const T* row = weights_at<T>(p.table, id / kPanelWidth, 0) + id % kPanelWidth;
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
