// Matrix products and embeddings on the rotated panels that ops/cpu/rotated_panels.py describes.
//
// A span's products are summed in integers, which is exact, and spans are added in order. So a
// token's result is the same to the bit however many others come with it.
#pragma once

#include "quantized_layout.h"
#include "rotation.h"
#include "word_product.h"

namespace lowering {
namespace {

using RotatedProblem = LinearProblem<RotatedPanels>;

// The levels of lowering/weights/layouts.py, each plus 32.
constexpr uint8_t kLevelsOf4Bits[] = {0, 8, 13, 17, 21, 24, 27, 30, 33, 36, 39, 42, 45, 49, 54, 61};
constexpr uint8_t kLevelsOf5Bits[] = {9,  12, 15, 17, 19, 21, 22, 23, 24, 25, 26,
                                      27, 28, 29, 30, 31, 32, 33, 34, 35, 36, 37,
                                      38, 39, 40, 41, 42, 44, 46, 48, 50, 53};

// Levels are unsigned numbers of this many bits, whose middle stands for zero.
constexpr int level_bits(int bits) { return bits == 8 ? 8 : 6; }

template <int kBits>
LOWERING_INLINE Ints read_levels(const uint8_t* lines, int quad) {
  if constexpr (kBits > 5) return read_quad<kBits>(lines, quad);
  const Ints low = read_quad<4>(lines, quad);
  if constexpr (kBits == 4) return look_up(kLevelsOf4Bits, low);
  const int8_t bit = 1 << quad;
  const Bytes high = read<Bytes>(lines + 4 * kLineBytes) & bit;
  return (Ints)(high == 0 ? (Bytes)look_up(kLevelsOf5Bits, low)
                          : (Bytes)look_up(kLevelsOf5Bits + 16, low));
}

const uint8_t* span_at(const RotatedPanels& weight, Index panel, Index span) {
  return weight.data + (panel * (weight.depth / weight.span) + span) * weight.span_bytes;
}

// sums[kRows, kPanelWidth] += rows x one span, whose levels take kStoredBits. It calls fetch() once
// for each run.
template <int kRows, int kStoredBits, int kLevelBits, class Row, class Fetch>
LOWERING_INLINE void add_span_product(float* sums, const Row* rows, const uint8_t* span, Index runs,
                                      Fetch&& fetch) {
  constexpr int kVectors = kRows == 1 ? kPanelVectors : kByteVectors;
  constexpr int kZero = (1 << (kLevelBits - 1)) - ByteDots<kLevelBits>::kShift;
  LOWERING_NO_UNROLL for (Index lane = 0; lane < kPanelWidth; lane += kVectors * kLanes) {
    ByteTile<kLevelBits, kRows, kVectors> tile;
    const uint8_t* lines = span + kScaleBytes + 4 * lane;
    const int8_t* values = rows->values;
    LOWERING_NO_UNROLL for (Index run = 0; run < runs; ++run) {
      if (lane == 0) fetch();
      LOWERING_UNROLL for (int quad = 0; quad < kRunQuads; quad += 2) {
        tile.template add<sizeof(*rows)>(values + 4 * quad, [&](int i, int v) LOWERING_INLINED {
          return read_levels<kStoredBits>(lines + 4 * v * kLanes, quad + i);
        });
      }
      lines = opaque(lines + kStoredBits * kLineBytes), values = opaque(values + kRunDepth);
    }
    add_scaled<kRows, kVectors, kZero>(
        sums, rows, span, lane, [&](int r, int v) LOWERING_INLINED { return tile.at(r, v); });
  }
}

// A span with a byte for each level, unpacked once for many tiles to use.
struct alignas(64) UnpackedSpan {
  uint8_t bytes[kScaleBytes + kBlockDepth * kPanelWidth];
};

template <int kBits, class Fetch>
LOWERING_INLINE void unpack(const uint8_t* span, Index runs, UnpackedSpan& unpacked,
                            Fetch&& fetch) {
  std::memcpy(unpacked.bytes, span, kScaleBytes);
  for (Index run = 0; run < runs; ++run) {
    fetch();
    const uint8_t* from = span + kScaleBytes + run * kBits * kLineBytes;
    uint8_t* to = unpacked.bytes + kScaleBytes + run * kRunQuads * kLineBytes;
    for (Index at = 0; at < kLineBytes; at += sizeof(Ints)) {
      LOWERING_UNROLL for (int quad = 0; quad < kRunQuads; ++quad) {
        write(to + quad * kLineBytes + at, read_levels<kBits>(from + at, quad));
      }
    }
  }
}

template <int kRows, int kLevelBits>
LOWERING_APART void add_unpacked(float* sums, const RotatedRow* rows, const UnpackedSpan& span,
                                 Index runs) {
  add_span_product<kRows, 8, kLevelBits>(sums, rows, span.bytes, runs, [] {});
}

template <int kBits, bool kInWords = kBits == 8 && ByteDots<kBits>::kSlowerThanPairs,
          class Row = std::conditional_t<kInWords, WordRow, RotatedRow>>
struct RotatedProduct : RotatedInput<Row> {
  static constexpr Index kRows = kByteRows, kChunkBlocks = kInWords ? 4 : 8;
  using Prepared = std::conditional_t<kInWords, WordSpan, UnpackedSpan>;
  using RotatedInput<Row>::RotatedInput, RotatedInput<Row>::tiling, RotatedInput<Row>::rows;

  Index runs() const { return tiling.block_depth / kRunDepth; }
  const char* stored(const RotatedPanels& weight, Index panel, Index span) const {
    return reinterpret_cast<const char*>(span_at(weight, panel, span));
  }
  void prepare(const RotatedPanels& weight, Index panel, Index span, Prepared& prepared) const {
    unpack<kBits>(span_at(weight, panel, span), runs(), prepared, [] {});
  }
  LOWERING_INLINE void add(const Prepared& prepared, Index span, Index token, Index tokens,
                           float* sums) const {
    const Row* tile = rows + tiling.place(token, span);
    with_constant<kRows>(tokens, [&]<int kHeight>() LOWERING_INLINED {
      add_unpacked<kHeight, level_bits(kBits)>(sums, tile, prepared, runs());
    });
  }
};

// A step of one tile unpacks the codes in registers. kRows is one more for any longer step.
template <int kBits, int kRows>
LOWERING_APART void add_streams(const RotatedProduct<kBits>& product, const RotatedPanels weight,
                                const Streams streams) {
  const Index tokens = product.tiling.tokens, runs = product.runs();
  const uint8_t* span = span_at(weight, streams.first_panel, 0);
  const Index stride = span_at(weight, streams.first_panel + streams.panel_step, 0) - span;
  Lookahead<kBits + 1> fetch(streams, stride, weight.span_bytes / runs);
  for (Index index = 0; index < product.tiling.blocks; ++index, span += weight.span_bytes) {
    fetch.start(span + weight.span_bytes);
    for (Index stream = 0; stream < streams.count; ++stream) {
      float* sums = streams.sums + stream * tokens * kPanelWidth;
      if constexpr (kRows <= kByteRows) {
        add_span_product<kRows, kBits, level_bits(kBits)>(sums, product.rows + index * kByteRows,
                                                          span + stream * stride, runs, fetch);
      } else {
        typename RotatedProduct<kBits>::Prepared unpacked;
        unpack<kBits>(span + stream * stride, runs, unpacked, fetch);
        for (Index token = 0; token < tokens; token += kByteRows) {
          product.add(unpacked, index, token, tokens - token, sums + token * kPanelWidth);
        }
      }
    }
  }
}

void rotated_linear(const RotatedProblem& p, const Workers& workers) {
  with_bits(p.weights[0].bits, [&]<int kBits>() {
    const RotatedProduct<kBits> product(p, workers);
    if (p.tokens > kMostStepTokens) return multiply_in_blocks(p, workers, product);
    multiply_in_streams<2>(p, workers, [&](const RotatedPanels& weight, const Streams& streams) {
      with_constant<kByteRows + 1>(
          p.tokens, [&]<int kRows>() { add_streams<kBits, kRows>(product, weight, streams); });
    });
  });
}

// One row of one span, with the rotation undone.
template <int kSpan>
void read_row(const UnpackedSpan& span, Index row, int zero, const float* balance, float* output) {
  float levels[kSpan];
  for (Index k = 0; k < kSpan; ++k) {
    levels[k] = span.bytes[kScaleBytes + k / 4 * kLineBytes + 4 * row + k % 4] - zero;
  }
  Floats x[kSpan / kLanes];
  std::memcpy(x, levels, sizeof levels);
  hadamard(x);
  const float scale =
      kept_length<kSpan>() * load(reinterpret_cast<const BFloat16*>(span.bytes) + row, 1)[0];
  for (Index v = 0; v < kSpan / kLanes; ++v) {
    store(output + v * kLanes, x[v] * scale * load(balance + v * kLanes));
  }
}

void rotated_embedding(const EmbeddingProblem<RotatedPanels>& p, const Workers& workers) {
  const RotatedPanels& table = p.table;
  const int zero = 1 << (level_bits(table.bits) - 1);
  for_each_row(workers, p.tokens, table.depth, [&](Index token) {
    const Index panel = p.ids[token] / kPanelWidth, row = p.ids[token] % kPanelWidth;
    for (Index start = 0; start < table.depth; start += table.span) {
      UnpackedSpan span;
      with_bits(table.bits, [&]<int kBits>() {
        unpack<kBits>(span_at(table, panel, start / table.span), table.span / kRunDepth, span,
                      [] {});
      });
      with_span(table.span, [&]<int kSpan>() {
        read_row<kSpan>(span, row, zero, table.balance + start,
                        p.output + token * table.depth + start);
      });
    }
  });
}

}  // namespace
}  // namespace lowering
