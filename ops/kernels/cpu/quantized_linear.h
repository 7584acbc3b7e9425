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

// One tile of a step times one block of a panel. It calls fetch() once for each run.
template <int kBits, int kRows, class Fetch>
LOWERING_INLINE void add_step_tile(float* sums, const RoundedInput<kBits>& input, Index token,
                                   const QuantizedPanels& weight, Index panel, Index block,
                                   Fetch&& fetch) {
  const Index first = input.tiling.place(token, block), start = block * kBlockDepth;
  uint32_t any_coarse = 0;
  for (int row = 0; row < kRows; ++row) any_coarse |= input.coarse[first + row];
  auto add_group = [&](auto codes, Index group, int first_quad) LOWERING_INLINED {
    GroupTerms terms;
    codes.read_terms(ByteDots<kBits>::kShift, terms);
    add_group_product<kRows, kBits>(sums, input.rows + first, group, codes.lines, first_quad,
                                    terms);
    if (any_coarse >> group & 1) [[unlikely]] {
      LOWERING_NO_UNROLL for (int row = 0; row < kRows; ++row) {
        if (!(input.coarse[first + row] >> group & 1)) continue;
        add_group_product<1, kBits>(sums + row * kPanelWidth, input.remainders + first + row, group,
                                    codes.lines, first_quad, terms);
      }
    }
  };
  for (Index run = start; run < start + input.tiling.depth_of(block); run += kRunDepth) {
    if (token == 0) fetch();
    for_each_group<kBits>(weight, panel, run, add_group);
  }
}

// Steps, with or without guesses, all go this way, so their results agree to the bit.
template <int kBits>
LOWERING_APART void add_streams(const RoundedInput<kBits> input, const QuantizedPanels weight,
                                const Streams streams) {
  const Index tokens = input.tiling.tokens, bytes = run_bytes(weight);
  Lookahead<kBits + 1> fetch(streams, streams.panel_step * weight.depth / kRunDepth * bytes, bytes);
  for (Index block = 0; block < input.tiling.blocks; ++block) {
    fetch.start(
        stored_at(weight, streams.first_panel, block * kBlockDepth + input.tiling.depth_of(block)));
    for (Index stream = 0; stream < streams.count; ++stream) {
      const Index panel = streams.first_panel + stream * streams.panel_step;
      for (Index token = 0; token < tokens; token += kByteRows) {
        float* sums = streams.sums + (stream * tokens + token) * kPanelWidth;
        with_constant<kByteRows>(tokens - token, [&]<int kRows>() LOWERING_INLINED {
          add_step_tile<kBits, kRows>(sums, input, token, weight, panel, block, fetch);
        });
      }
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
  multiply_in_streams<2>(p, workers, [&](const QuantizedPanels& weight, const Streams& streams) {
    add_streams(input, weight, streams);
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
