// The left side of attention's products: a tile's queries, or its weights for a block of keys.
//
// Most of a long prompt's work is blocks that lie before all of a tile's queries. With a 16-bit
// cache those go through 16-bit integers, whose steps then depend on no later token.
#pragma once

#include "pair_product.h"

namespace lowering {
namespace {

class LeftSide {
 public:
  static Index floats(Index rows) { return round_up(rows * (kBlockDepth / 2 + 1), kPanelWidth); }

  LeftSide(Rows<const float> values, Index rows, float* memory)
      : values(values), rows_(rows), memory_(memory) {}

  const Rows<const float> values;

#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  bool can_round(Index depth) const { return rows_ >= kFewestPairRows && depth <= kBlockDepth; }

  template <bool kJudge>
  void round(Index depth) const {
    for (Index row = 0; row < rows_; ++row)
      steps()[row] = round_row<kJudge>(values[row], depth, pairs()[row]);
  }
#else
  bool can_round(Index) const { return false; }
  template <bool>
  void round(Index) const {}
#endif

  // Adds the product of the rows from `first` on.
  void multiply([[maybe_unused]] bool rounded, Rows<float> sums, Index first, const float* panel,
                Index depth, Upcoming upcoming) const {
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
    if (rounded)
      return add_rounded_product(sums, {values, pairs(), steps()}, rows_, panel, depth, upcoming);
#endif
    add_float_product(sums.from(first), values.from(first), rows_ - first, panel, depth, upcoming);
  }

 private:
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  PairRow* pairs() const { return reinterpret_cast<PairRow*>(memory_); }
#endif
  float* steps() const { return memory_ + rows_ * kBlockDepth / 2; }

  Index rows_;
  float* memory_;
};

}  // namespace
}  // namespace lowering
