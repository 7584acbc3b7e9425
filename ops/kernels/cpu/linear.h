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

template <int kRows, class T>
LOWERING_APART void add_streams(const LinearProblem<Panels>& p, const Streams& streams) {
  constexpr Index kTurnDepth = kRows <= 2 ? 4 : 8, kRowBytes = kPanelWidth * sizeof(T);
  constexpr Index kAhead = 512 / sizeof(T);
  const Index depth = p.weight.depth, stride = streams.panel_step * depth * kPanelWidth;
  const T* first = weights_at<T>(p.weight, streams.first_panel, 0);
  auto turn = [&, x = p.x, sums = streams.sums](Index k, Index count) LOWERING_INLINED {
    for (Index i = 0; i < streams.count; ++i) {
      const T* panel = first + i * stride + k * kPanelWidth;
      add_tile_product<kRows>({sums + i * kRows * kPanelWidth, kPanelWidth}, {x + k, depth}, panel,
                              count, {panel + kAhead, kRowBytes});
    }
  };
  Index k = 0;
  for (; k + kTurnDepth <= depth; k += kTurnDepth) turn(k, kTurnDepth);
  for (; k < depth; ++k) turn(k, 1);
}

template <class T>
void linear_in(const LinearProblem<Panels>& p, const Workers& workers) {
  if (p.tokens <= kTileRows) {
    return multiply_in_streams(p, workers, [&](const Streams& streams) {
      with_constant<kTileRows>(p.tokens, [&]<int kRows>() { add_streams<kRows, T>(p, streams); });
    });
  }
  auto stored = [&](const Block& b, float* = nullptr) {
    return weights_at<T>(p.weight, b.panel, b.start);
  };
  auto next = [&](const Block& b) {
    return Upcoming{stored(b) + b.depth * kPanelWidth, kPanelWidth * sizeof(T)};
  };
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  // Float32 weights are computed in float32 throughout.
  if constexpr (sizeof(T) < sizeof(float)) {
    if (p.tokens >= kFewestPairRows) return multiply_in_pairs(p, workers, stored, next);
  }
#endif
  multiply_in_blocks(p, workers, [&](const Block& b) {
    const Rows<const float> x{p.x + b.start, p.weight.depth};
    add_float_product(b.sums, x.from(b.first_token), b.tokens, stored(b), b.depth, next(b));
  });
}

void linear(const LinearProblem<Panels>& p, const Workers& workers) {
  if (p.tokens > 0) with_element_type(p.weight, [&]<class T>() { linear_in<T>(p, workers); });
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
