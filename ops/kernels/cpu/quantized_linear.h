// Matrix products and embeddings on quantized panels.
#pragma once

#include "byte_product.h"
#include "pair_product.h"
#include "quantized_layout.h"

namespace lowering {
namespace {

using QuantizedProblem = LinearProblem<QuantizedPanels>;

Index run_bytes(const QuantizedPanels& w) { return w.span_bytes * kRunDepth / w.span; }

const uint8_t* stored_at(const QuantizedPanels& w, Index panel, Index start) {
  return w.data + (panel * w.depth + start) / kRunDepth * run_bytes(w);
}

// Steps, with or without guesses, all go this way, so their results agree to the bit.
template <int kBits, int kRows>
LOWERING_APART void add_streams(const RoundedInput<kBits> input, const QuantizedPanels weight,
                                const Streams streams) {
  const Index tokens = kRows == 1 ? 1 : input.tiling.tokens, bytes = run_bytes(weight);
  const Index stride = streams.panel_step * (weight.depth / kRunDepth) * bytes;
  const uint8_t* ahead = stored_at(weight, streams.first_panel, 0) + bytes + 256;
  for (Index start = 0; start < weight.depth; start += kRunDepth, ahead += bytes) {
    auto place = [&](size_t token) { return input.tiling.place(token, start / kBlockDepth); };
    for (Index stream = 0, fetched = 0; stream < streams.count; ++stream) {
      // Memory is asked for a line from each stream in turn, which is the order it is fastest in.
      for (; fetched * streams.count < (stream + 1) * bytes; fetched += 64) {
        for (Index i = 0; i < streams.count; ++i) __builtin_prefetch(ahead + i * stride + fetched);
      }
      const Rows<float> sums{streams.sums + stream * tokens * kPanelWidth, kPanelWidth};
      const Index panel = streams.first_panel + stream * streams.panel_step;
      auto add_group = [&](auto codes, Index group, int first_quad) LOWERING_INLINED {
        GroupTerms terms;
        codes.read_terms(ByteDots<kBits>::kShift, terms);
        auto add = [&]<int kHeight>(const ByteRow<kBits>* rows, Index row) LOWERING_INLINED {
          add_group_product<kHeight, kBits>(sums[row], rows + place(row), group, codes.lines,
                                            first_quad, terms);
        };
        for (Index row = 0; row < tokens; row += kRows) {
          with_constant<kRows>(tokens - row, [&]<int kHeight>() LOWERING_INLINED {
            add.template operator()<kHeight>(input.rows, row);
          });
        }
        for (Index row = 0; row < tokens; ++row) {
          const bool coarse = input.coarse[place(row)] >> group & 1;
          if (coarse) [[unlikely]]
            add.template operator()<1>(input.remainders, row);
        }
      };
      for_each_group<kBits>(weight, panel, start, add_group);
    }
  }
}

// A block's codes and terms, unpacked once for many tiles of rows to use.
template <int kBits>
struct UnpackedBlock {
  static constexpr Index kGroupDepth = group_depth(kBits), kGroups = kBlockDepth / kGroupDepth;
  alignas(64) int32_t quads[kGroups][kGroupDepth / 4][kPanelWidth];
  GroupTerms terms[kGroups];
  Index groups;

  LOWERING_INLINE void keep(const Group<kBits>& codes, Index group, int first_quad) {
    codes.read_terms(ByteDots<kBits>::kShift, terms[group]);
    for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
      LOWERING_UNROLL for (int quad = 0; quad < kGroupDepth / 4; ++quad) {
        write(quads[group][quad] + lane, codes(first_quad + quad, lane));
      }
    }
  }

  template <int kRows>
  LOWERING_INLINE void add(float* sums, const ByteRow<kBits>* rows, Index group) const {
    const uint8_t* lines = reinterpret_cast<const uint8_t*>(quads[group]);
    add_group_product<kRows, 8>(sums, rows, group, lines, 0, terms[group]);
  }
};

struct QuantizedBlocks {
  static const char* stored(const QuantizedPanels& weight, Index panel, Index block) {
    return reinterpret_cast<const char*>(stored_at(weight, panel, block * kBlockDepth));
  }
};

// A Product for multiply_in_blocks.
template <int kBits>
struct GroupProduct : QuantizedBlocks {
  static constexpr Index kRows = kByteRows, kChunkBlocks = 8;
  using Prepared = UnpackedBlock<kBits>;
  const RoundedInput<kBits>& input;
  const Tiling<kRows>& tiling = input.tiling;

  void prepare(const QuantizedPanels& weight, Index panel, Index block, Prepared& prepared) const {
    const Index depth = tiling.depth_of(block);
    prepared.groups = depth / prepared.kGroupDepth;
    for (Index start = 0; start < depth; start += kRunDepth) {
      for_each_group<kBits>(weight, panel, block * kBlockDepth + start,
                            [&](auto... group) LOWERING_INLINED { prepared.keep(group...); });
    }
  }

  void add(const Prepared& prepared, Index block, Index token, Index tokens, float* sums) const {
    const Index first = tiling.place(token, block);
    const ByteRow<kBits>* rows = input.rows + first;
    with_constant<kRows>(tokens, [&]<int kHeight>() LOWERING_APART {
      for (Index group = 0; group < prepared.groups; ++group) {
        prepared.template add<kHeight>(sums, rows, group);
      }
    });
    for (Index row = 0; row < tokens; ++row) {
      for (uint32_t coarse = input.coarse[first + row]; coarse; coarse &= coarse - 1) {
        prepared.template add<1>(sums + row * kPanelWidth, input.remainders + first + row,
                                 __builtin_ctz(coarse));
      }
    }
  }
};

// To weights[depth, kPanelWidth], for the rows from `lane` up to `end`.
template <int kBits>
void dequantize(const QuantizedPanels& weight, Index panel, Index first, Index depth, Index lane,
                Index end, float* weights) {
  for (Index start = first; start < first + depth; start += kRunDepth) {
    for_each_group<kBits>(
        weight, panel, start, [&](auto codes, Index group, int first_quad) LOWERING_INLINED {
          for (Index at = lane; at < end; at += kLanes) {
            codes.dequantize(first_quad, at, weights + group * codes.kDepth * kPanelWidth);
          }
        });
  }
}

// A Reader for PairProduct.
template <int kBits>
struct Dequantizer : QuantizedBlocks {
  struct Block {
    alignas(64) float values[kBlockDepth * kPanelWidth];
  };

  static void read(const QuantizedPanels& weight, Index panel, Index block, Block& to) {
    const Index start = block * kBlockDepth, depth = least(kBlockDepth, weight.depth - start);
    dequantize<kBits>(weight, panel, start, depth, 0, kPanelWidth, to.values);
  }
};

template <int kBits>
void quantized_linear_in(const QuantizedProblem& p, const Workers& workers) {
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  if constexpr (ByteDots<kBits>::kSlowerThanPairs) {
    using Pairs = PairProduct<QuantizedPanels, Dequantizer<kBits>>;
    if (p.tokens >= 4 * kFewestPairRows) return multiply_in_blocks(p, workers, Pairs(p, workers));
  }
#endif
  const RoundedInput<kBits> input(p, workers);
  if (p.tokens > kMostStepTokens) {
    return multiply_in_blocks(p, workers, GroupProduct<kBits>{{}, input});
  }
  multiply_in_streams<4>(p, workers, [&](const QuantizedPanels& weight, const Streams& streams) {
    p.tokens == 1 ? add_streams<kBits, 1>(input, weight, streams)
                  : add_streams<kBits, kByteRows>(input, weight, streams);
  });
}

void quantized_linear(const QuantizedProblem& p, const Workers& workers) {
  with_bits(p.weights[0].bits,
            [&]<int kBits>() { quantized_linear_in<kBits>(normalized(p, workers), workers); });
}

void quantized_embedding(const EmbeddingProblem<QuantizedPanels>& p, const Workers& workers) {
  const Index width = p.table.depth;
  with_bits(p.table.bits, [&]<int kBits>() {
    for_each_row(workers, p.tokens, width, [&](Index token) {
      const Index panel = p.ids[token] / kPanelWidth, row = p.ids[token] % kPanelWidth;
      alignas(64) float weights[kBlockDepth][kPanelWidth];
      for (Index start = 0; start < width; start += kBlockDepth) {
        const Index depth = least(kBlockDepth, width - start);
        dequantize<kBits>(p.table, panel, start, depth, row - row % kLanes, row + 1, weights[0]);
        for (Index k = 0; k < depth; ++k) p.output[token * width + start + k] = weights[k][row];
      }
    });
  });
}

}  // namespace
}  // namespace lowering
