// Rows times one block of a quantized panel, on byte dot products.
//
// Activations are rounded to bytes with a step for each group. Where an outlier makes that step too
// coarse for most of its group, what the rounding lost is rounded again and multiplied as well.
#pragma once

#include "byte_dots.h"
#include "panel_tasks.h"
#include "quantized_layout.h"

namespace lowering {
namespace {

constexpr float kCoarseByte = 2.5f;  // a value of fewer steps than this is coarse

template <int kBits>
struct ByteRow {
  static constexpr Index kGroups = kBlockDepth / group_depth(kBits);
  int8_t values[kBlockDepth];
  // For each group, its step, and the total of its rounded values for the weights' offsets.
  float steps_and_totals[2 * kGroups];
};

// Rounds one group into `row`, and leaves what was lost in `x`. Returns whether that is small.
template <int kBits, int kVectors>
LOWERING_INLINE bool round_group(Floats (&x)[kVectors], ByteRow<kBits>& row, Index group) {
  const float step = peak(x) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  Floats total{};
  Ints balance{};
  for (int v = 0; v < kVectors; ++v) {
    const Ints rounded = nearest(x[v] * inverse);
    store(row.values + (group * kVectors + v) * kLanes, rounded);
    balance += votes(x[v], x[v] * inverse, kCoarseByte);
    total += to_floats(rounded);
    x[v] -= to_floats(rounded) * step;
  }
  row.steps_and_totals[2 * group] = step;
  row.steps_and_totals[2 * group + 1] = step * sum(total);
  return sum(to_floats(balance)) >= 0;
}

// Returns a bit for each group that needs its `remainder` too.
template <int kBits>
uint32_t round_to_bytes(const float* x, Index depth, ByteRow<kBits>& row,
                        ByteRow<kBits>& remainder) {
  constexpr int kVectors = group_depth(kBits) / kLanes;
  uint32_t coarse = 0;
  for (Index group = 0; group < depth / group_depth(kBits); ++group) {
    Floats values[kVectors];
    for (int v = 0; v < kVectors; ++v) values[v] = load(x + (group * kVectors + v) * kLanes);
    if (round_group(values, row, group)) continue;
    round_group(values, remainder, group);
    coarse |= 1u << group;
  }
  return coarse;
}

// sums[kRows, kPanelWidth] += one group of the rows x its weights. `lines` are its run's, with
// the codes stored in kStoredBits.
template <int kRows, int kStoredBits, int kBits>
LOWERING_INLINE void add_group_product(float* sums, const ByteRow<kBits>* rows, Index group,
                                       const uint8_t* lines, int first_quad,
                                       const GroupTerms& terms) {
  constexpr int kVectors = kRows == 1 ? kPanelVectors : kByteVectors;
  constexpr int kQuads = group_depth(kBits) / 4;
  constexpr Index kRowWords = sizeof(*rows) / 4;
  LOWERING_NO_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
    const int8_t* values = opaque(rows->values + group * group_depth(kBits));
    const uint8_t* codes = opaque(lines + 4 * lane);
    ByteTile<kBits, kRows, kVectors> tile;
    LOWERING_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
      tile.template add<sizeof(*rows)>(values + 4 * quad, [&](int i, int v) LOWERING_INLINED {
        return read_quad<kStoredBits>(codes + 4 * v * kLanes, first_quad + quad + i);
      });
    }
    const float* step_and_total = opaque(rows->steps_and_totals + 2 * group);
    LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
      const float step = step_and_total[r * kRowWords], total = step_and_total[r * kRowWords + 1];
      LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Index at = lane + v * kLanes;
        const Floats scaled = to_floats(tile.at(r, v)) * load(terms.scales + at);
        const Floats shifted = load(sums + r * kPanelWidth + at) + total * load(terms.offsets + at);
        store(sums + r * kPanelWidth + at, shifted + step * scaled);
      }
    }
  }
}

// Every token's blocks, rounded. Each array is in the order of the tiling.
template <int kBits>
struct RoundedInput {
  Tiling<kByteRows> tiling;
  ByteRow<kBits>*rows, *remainders;
  uint32_t* coarse;  // a bit for each group that has a remainder

  RoundedInput(const LinearProblem<QuantizedPanels>& p, const Workers& workers)
      : tiling{p.tokens, p.depth},
        rows(scratch<ByteRow<kBits>>(Scratch::kShared, 2 * tiling.size())),
        remainders(rows + tiling.size()),
        coarse(scratch<uint32_t>(Scratch::kStaging, tiling.size())) {
    tiling.for_each_block(p.x, workers, [&](const float* x, Index depth, Index i) {
      coarse[i] = round_to_bytes(x, depth, rows[i], remainders[i]);
    });
  }
};

}  // namespace
}  // namespace lowering
