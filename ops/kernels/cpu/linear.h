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

// The first tile has kRows tokens, and asks for the memory. Any others find the weights in cache.
template <int kRows, class T>
LOWERING_APART void add_streams(const LinearProblem<Panels>& p, const Panels& weight,
                                const Streams streams) {
  constexpr Index kTurnDepth = kRows <= 2 ? 4 : 32, kRowBytes = kPanelWidth * sizeof(T);
  constexpr Index kAhead = 2048 / sizeof(T);
  const Index depth = p.depth, stride = streams.panel_step * depth * kPanelWidth;
  const Index tokens = kRows < kTileRows ? kRows : p.tokens;
  const T* first = weights_at<T>(weight, streams.first_panel, 0);
  auto turn = [&, x = p.x](Index k, Index count) LOWERING_INLINED {
    const Rows<const float> left{x + k, depth};
    for (Index i = 0; i < streams.count; ++i) {
      const T* panel = first + i * stride + k * kPanelWidth;
      const Rows<float> sums{streams.sums + i * tokens * kPanelWidth, kPanelWidth};
      add_tile_product<kRows>(sums, left, panel, count, {panel + kAhead, kRowBytes});
      if (tokens == kRows) continue;
      add_float_product(sums.from(kRows), left.from(kRows), tokens - kRows, panel, count,
                        {panel, 0});
    }
  };
  Index k = 0;
  for (; k + kTurnDepth <= depth; k += kTurnDepth) turn(k, kTurnDepth);
  for (; k < depth; ++k) turn(k, 1);
}

template <class T>
struct PanelReader {
  struct Block {
    const T* values;
  };

  static const char* stored(const Panels& weight, Index panel, Index block) {
    return reinterpret_cast<const char*>(weights_at<T>(weight, panel, block * kBlockDepth));
  }
  static void read(const Panels& weight, Index panel, Index block, Block& to) {
    to.values = weights_at<T>(weight, panel, block * kBlockDepth);
  }
};

// A Product for multiply_in_blocks, which reads the weights where they lie.
template <class T>
struct FloatProduct : PanelReader<T> {
  static constexpr Index kRows = kTileRows, kChunkBlocks = 8 / sizeof(T);
  using Prepared = typename PanelReader<T>::Block;
  Tiling<kRows> tiling;
  const float* x;

  void prepare(const Panels& weight, Index panel, Index block, Prepared& prepared) const {
    this->read(weight, panel, block, prepared);
  }
  void add(const Prepared& prepared, Index block, Index token, Index tokens, float* sums) const {
    const Rows<const float> left{x + token * tiling.depth + block * kBlockDepth, tiling.depth};
    add_float_product({sums, kPanelWidth}, left, tokens, prepared.values, tiling.depth_of(block),
                      {left[kRows], 0});
  }
};

template <class T>
void linear_in(const LinearProblem<Panels>& p, const Workers& workers) {
  if (p.tokens < kFewestPairRows) {
    return multiply_in_streams<4>(p, workers, [&](const Panels& weight, const Streams& streams) {
      with_constant<kTileRows>(p.tokens,
                               [&]<int kRows>() { add_streams<kRows, T>(p, weight, streams); });
    });
  }
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  // Float32 weights are computed in float32 throughout.
  if constexpr (sizeof(T) < sizeof(float)) {
    return multiply_in_blocks(p, workers, PairProduct<Panels, PanelReader<T>>(p, workers));
  }
#endif
  multiply_in_blocks(p, workers, FloatProduct<T>{{}, {p.tokens, p.depth}, p.x});
}

void linear(const LinearProblem<Panels>& p, const Workers& workers) {
  with_element_type(p.weights[0],
                    [&]<class T>() { linear_in<T>(normalized(p, workers), workers); });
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
