// Rows times one block of a quantized panel, on byte dot products.
//
// Activations are rounded to bytes with a step for each group. Where an outlier makes that step too
// coarse for most of its group, what the rounding lost is rounded again and multiplied as well.
#pragma once

#include "byte_dots.h"
#include "quantized_block.h"

namespace lowering {
namespace {

constexpr float kCoarseByte = 2.5f;  // a value of fewer steps than this is coarse

template <int kBits>
struct alignas(64) ByteRow {
  static constexpr Index kGroups = QuantizedBlock<kBits>::kGroups;
  int8_t values[kBlockDepth];
  float steps[kGroups];
  int32_t biases[kGroups];
  float totals[kGroups];  // of the values before rounding, for the weights' offsets
};

// Rounds one group into `row`, and leaves what was lost in `x`. Returns whether that is small.
template <int kBits, int kVectors>
LOWERING_INLINE bool round_group(Floats (&x)[kVectors], ByteRow<kBits>& row, Index group) {
  // As integers, magnitudes keep their order and NaN is the largest, so NaN reaches the step.
  auto higher = [](Floats a, Floats b) { return (Ints)a > (Ints)b ? a : b; };
  Floats top{}, total{}, rounded_total{};
  for (Floats values : x) top = higher(top, magnitude(values));
  const float step = fold(top, higher) / 127, inverse = step > 1e-36f ? 1 / step : 0;
  Ints balance{};
  for (int v = 0; v < kVectors; ++v) {
    const Ints rounded = nearest(x[v] * inverse);
    store(row.values + (group * kVectors + v) * kLanes, rounded);
    balance += votes(x[v], x[v] * inverse, kCoarseByte);
    total += x[v];
    rounded_total += to_floats(rounded);
    x[v] -= to_floats(rounded) * step;
  }
  row.steps[group] = step;
  const bool finite = step < __builtin_inff();
  row.biases[group] = finite ? static_cast<int32_t>(sum(rounded_total)) * -(1 << (kBits - 1)) : 0;
  row.totals[group] = sum(total);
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

// Codes as they are stored. They are unpacked as they are used.
template <int kBits>
struct PackedCodes {
  const uint8_t* const* runs;

  LOWERING_INLINE Ints operator()(Index run, int quad, Index lane) const {
    return ByteDots<kBits>::adapt(read_quad<kBits>(runs[run] + 4 * lane, quad));
  }
};

// Codes unpacked once, for many tiles of rows to use.
template <int kBits>
struct alignas(64) UnpackedCodes {
  int32_t quads[kBlockRuns][kRunQuads][kPanelWidth];

  LOWERING_INLINE explicit UnpackedCodes(const QuantizedBlock<kBits>& block) {
    for (Index run = 0; run < block.run_count; ++run) {
      for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
        LOWERING_UNROLL for (int quad = 0; quad < kRunQuads; ++quad) {
          write(quads[run][quad] + lane, PackedCodes<kBits>{block.runs}(run, quad, lane));
        }
      }
    }
  }
  LOWERING_INLINE Ints operator()(Index run, int quad, Index lane) const {
    return read<Ints>(quads[run][quad] + lane);
  }
};

// sums[kRows, kPanelWidth] += rows x the block's scaled codes, over the groups that have a bit in
// `wanted`. Each run also fetches `upcoming.step` bytes.
template <int kRows, int kBits, class Codes>
__attribute__((noinline)) void add_byte_product(float* sums, const ByteRow<kBits>* rows,
                                                const QuantizedBlock<kBits>& block,
                                                const Codes& codes, uint32_t wanted,
                                                Upcoming upcoming) {
  using Dots = ByteDots<kBits>;
  constexpr int kVectors = kRows == 1 ? kPanelVectors : kTileVectors / kTileRows;
  constexpr int kQuads = group_depth(kBits) / 4, kRunGroups = kRunQuads / kQuads;
  for (Index run = 0; run < block.run_count; ++run) {
    upcoming.fetch_lines(run);
    LOWERING_UNROLL for (int part = 0; part < kRunGroups; ++part) {
      const Index group = run * kRunGroups + part;
      if (!(wanted >> group & 1)) continue;
      _Pragma("GCC unroll 1") for (Index lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
        Ints tile[kRows][kVectors];
        LOWERING_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
          tile[i / kVectors][i % kVectors] = Dots::open(rows[i / kVectors].biases[group]);
        }
        LOWERING_UNROLL for (int quad = part * kQuads; quad < (part + 1) * kQuads; ++quad) {
          LOWERING_UNROLL for (int r = 0; r < kRows; ++r) {
            const Ints x = read<int32_t>(rows[r].values + run * kRunDepth + 4 * quad) + Ints{};
            LOWERING_UNROLL for (int v = 0; v < kVectors; ++v) {
              tile[r][v] = Dots::add(tile[r][v], codes(run, quad, lane + v * kLanes), x);
            }
          }
        }
        LOWERING_UNROLL for (int i = 0; i < kRows * kVectors; ++i) {
          const int r = i / kVectors, v = i % kVectors;
          const Floats step = rows[r].steps[group] * load(block.scales[group] + lane + v * kLanes);
          float* at = sums + r * kPanelWidth + lane + v * kLanes;
          store(at, load(at) + Dots::close(tile[r][v], rows[r].biases[group]) * step);
        }
        forget_memory();
      }
    }
  }
}

}  // namespace
}  // namespace lowering
