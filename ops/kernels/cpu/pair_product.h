// Many rows times one panel, on 16-bit integers, which x86 multiplies twice as fast as floats.
//
// Both sides are cut into blocks of kBlockDepth values, and each block is scaled to a length of
// just under 2^15 and rounded. By Cauchy-Schwarz no sum of products can then pass 2^30. An ordinary
// value keeps about 12 bits, where bfloat16 has 8. A block that outliers would leave coarse is
// marked as unfit, and is multiplied in float32.
#pragma once

#include "panel_tasks.h"

namespace lowering {
namespace {

constexpr float kBlockLength = 32767 - 16;  // rounding adds at most sqrt(kBlockDepth) / 2
constexpr float kCoarse = 128;              // a value of fewer steps than this is coarse

// With fewer rows, rounding the panel costs more than it saves.
constexpr Index kFewestPairRows = 24;

// Lane by lane, from a block's sum of squares: the step that its integers count in, and its
// inverse.
struct Steps {
  Floats size, inverse;

  LOWERING_INLINE explicit Steps(Floats squares) {
    Floats length;
    for (int i = 0; i < kLanes; ++i) length[i] = __builtin_sqrtf(squares[i]);
    size = length / kBlockLength;
    // Where the squares underflow or overflow, every value comes out coarse.
    inverse = ((squares > 1e-30f) & (squares < 1e38f)) ? 1.0f / size : Floats{};
  }
};

LOWERING_INLINE Ints pair_up(Floats first, Floats second) {
  return (nearest(first) & 0xffff) | nearest(second) << 16;
}

// A block is stored as pairs: value k, with value k + kLanes beside it, for k in every other run of
// kLanes. The order is free, as long as both sides share it.
constexpr Index pair_count(Index depth) { return round_up(depth, 2 * kLanes) / 2; }

LOWERING_INLINE void round_pairs(const float* x, Index depth, Floats inverse, int32_t* pairs) {
  for (Index k = 0; k < depth; k += 2 * kLanes) {
    const Floats a = load(x + k, depth - k);
    const Floats b = k + kLanes < depth ? load(x + k + kLanes, depth - k - kLanes) : Floats{};
    write(pairs + k / 2, pair_up(a * inverse, b * inverse));
  }
}

#if defined(LOWERING_HAS_PAIR_PRODUCTS)

struct alignas(64) PairRow {
  int32_t pairs[kBlockDepth / 2];
};

struct alignas(64) PairPanel {
  int32_t pairs[kBlockDepth / 2][kPanelWidth];
  float steps[kPanelWidth];
};

// Returns the row's step, or a negative number if it is unfit.
float round_row(const float* x, Index depth, PairRow& row) {
  const Steps steps(splat(dot(x, x, depth)));
  round_pairs(x, depth, steps.inverse, row.pairs);
  Ints balance{};
  for_each_vector(depth, [&](Index k, Index n) {
    balance += votes(load(x + k, n), load(x + k, n) * steps.inverse, kCoarse);
  });
  return sum(to_floats(balance)) >= 0 ? steps.size[0] : -1;
}

// Returns whether all the panel's columns are fit.
template <class T>
bool round_panel(const T* panel, Index depth, PairPanel& rounded) {
  Floats squares[kPanelVectors] = {};
  for (Index k = 0; k < depth; ++k) {
    LOWERING_UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      const Floats values = load(panel + k * kPanelWidth + v * kLanes);
      squares[v] += values * values;
    }
  }
  bool fit = true;
  for (Index column = 0; column < kPanelWidth; column += kLanes) {
    const Steps steps(squares[column / kLanes]);
    auto at = [&](Index k) {
      return k < depth ? load(panel + k * kPanelWidth + column) : Floats{};
    };
    Ints balance{};
    for (Index pair = 0; pair < pair_count(depth); ++pair) {
      const Index k = pair + (pair & -kLanes);
      const Floats a = at(k), b = at(k + kLanes);
      balance += votes(a, a * steps.inverse, kCoarse) + votes(b, b * steps.inverse, kCoarse);
      write(rounded.pairs[pair] + column, pair_up(a * steps.inverse, b * steps.inverse));
    }
    store(rounded.steps + column, steps.size);
    fit &= largest(to_floats(-balance)) <= 0;
  }
  return fit;
}

// sums[kRows, kPanelWidth] += rows x panel
template <int kRows>
LOWERING_APART void add_pair_product(Rows<float> sums, const PairRow* rows, const float* row_steps,
                                     const PairPanel& panel, Index depth) {
  constexpr int kVectors = kTileVectors / kTileRows;
  const Index pairs = pair_count(depth);
  for (Index column = 0; column < kPanelWidth; column += kVectors * kLanes) {
    Ints tile[kRows][kVectors] = {};
    for (Index run = 0; run < pairs; run += 8) {
      LOWERING_UNROLL for (Index i = 0; i < 8; ++i) {
        Ints right[kVectors];
        LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
          right[v] = read<Ints>(panel.pairs[run + i] + column + v * kLanes);
        }
        LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
          const Ints left = rows[r].pairs[run + i] + Ints{};
          LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
            tile[r][v] = add_product(tile[r][v], left, right[v]);
          }
        }
      }
    }
    LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
      LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index at = column + v * kLanes;
        const Floats step = row_steps[r] * load(panel.steps + at);
        store(sums[r] + at, load(sums[r] + at) + to_floats(tile[r][v]) * step);
      }
    }
  }
}

// Rows as they were, and as round_row left them.
struct RoundedRows {
  Rows<const float> floats;
  const PairRow* pairs;
  const float* steps;

  RoundedRows from(Index row) const { return {floats.from(row), pairs + row, steps + row}; }
};

// sums[rows, kPanelWidth] += left[rows, depth] x panel[depth, kPanelWidth], for one tile's rows.
// `rounded` is the panel as round_panel left it, or null if it is unfit.
template <class T>
LOWERING_INLINE void add_rounded_tile(Rows<float> sums, RoundedRows left, Index rows,
                                      const PairPanel* rounded, const T* panel, Index depth) {
  for (Index row = 0, height; row < rows; row += height) {
    // Tiles end where fitness changes, so a row's result never depends on its neighbours.
    const bool fit = left.steps[row] >= 0;
    for (height = 1; row + height < rows && (left.steps[row + height] >= 0) == fit;) ++height;
    if (!fit || !rounded) {
      add_float_product(sums.from(row), left.floats.from(row), height, panel, depth, {panel, 0});
      continue;
    }
    with_constant<kTileRows>(height, [&]<int kRows>() LOWERING_INLINED {
      add_pair_product<kRows>(sums.from(row), left.pairs + row, left.steps + row, *rounded, depth);
    });
  }
}

// A Product for multiply_in_blocks. A Reader has `stored`, and a Block that holds or points to a
// block's `values` once `read` has filled it.
template <class Weight, class Reader>
struct PairProduct : Reader {
  static constexpr Index kRows = kTileRows, kChunkBlocks = 4;
  struct Prepared {
    PairPanel rounded;
    typename Reader::Block block;
    bool fit;
  };

  Tiling<kRows> tiling;
  const float* x;
  PairRow* pairs;
  float* steps;

  PairProduct(const LinearProblem<Weight>& p, const Workers& workers)
      : tiling{p.tokens, p.depth},
        x(p.x),
        pairs(scratch<PairRow>(Scratch::kShared, tiling.size())),
        steps(scratch<float>(Scratch::kStaging, tiling.size())) {
    tiling.for_each_block(x, workers, [&](const float* values, Index depth, Index i) {
      steps[i] = round_row(values, depth, pairs[i]);
    });
  }

  void prepare(const Weight& weight, Index panel, Index block, Prepared& prepared) const {
    Reader::read(weight, panel, block, prepared.block);
    prepared.fit = round_panel(prepared.block.values, tiling.depth_of(block), prepared.rounded);
  }
  LOWERING_INLINE void add(const Prepared& prepared, Index block, Index token, Index tokens,
                           float* sums) const {
    const Index i = tiling.place(token, block);
    const Rows<const float> floats{x + token * tiling.depth + block * kBlockDepth, tiling.depth};
    add_rounded_tile({sums, kPanelWidth}, {floats, pairs + i, steps + i}, tokens,
                     prepared.fit ? &prepared.rounded : nullptr, prepared.block.values,
                     tiling.depth_of(block));
  }
};

#endif

}  // namespace
}  // namespace lowering
