// Matrix products and embeddings on quantized panels.
#pragma once

#include "byte_product.h"
#include "pair_product.h"
#include "quantized_layout.h"

namespace lowering {
namespace {

using QuantizedProblem = LinearProblem<QuantizedPanels>;

template <class Work>
void with_bits(const QuantizedPanels& panels, Work work) {
  if (panels.bits == 4) return work.template operator()<4>();
  if (panels.bits == 5) return work.template operator()<5>();
  if (panels.bits == 6) return work.template operator()<6>();
  work.template operator()<8>();
}

Index run_bytes(const QuantizedPanels& w) { return w.span_bytes * kRunDepth / w.span; }

const uint8_t* stored_at(const QuantizedPanels& w, Index panel, Index start) {
  return w.data + (panel * w.depth + start) / kRunDepth * run_bytes(w);
}

// Steps, with or without guesses, all go this way, so their results agree to the bit.
template <int kBits, int kRows>
LOWERING_APART void add_streams(const QuantizedProblem problem, const RoundedInput<kBits> input,
                                const Streams streams) {
  const QuantizedPanels& weight = problem.weight;
  const Index tokens = kRows == 1 ? 1 : problem.tokens, bytes = run_bytes(weight);
  const Index stride = streams.panel_step * (weight.depth / kRunDepth) * bytes;
  const uint8_t* ahead = stored_at(weight, streams.first_panel, 0) + bytes + 256;
  for (Index start = 0; start < weight.depth; start += kRunDepth, ahead += bytes) {
    const Index first = start / kBlockDepth * tokens;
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
          add_group_product<kHeight, kBits>(sums[row], rows + first + row, group, codes.lines,
                                            first_quad, terms);
        };
        for (Index row = 0; row < tokens; row += kRows) {
          with_constant<kRows>(tokens - row, [&]<int kHeight>() LOWERING_INLINED {
            add.template operator()<kHeight>(input.rows, row);
          });
        }
        for (Index row = 0; row < tokens; ++row) {
          const bool coarse = input.coarse[first + row] >> group & 1;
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

  UnpackedBlock(const QuantizedPanels& weight, const Block& b) : groups(b.depth / kGroupDepth) {
    for (Index start = b.start; start < b.start + b.depth; start += kRunDepth) {
      for_each_group<kBits>(weight, b.panel, start,
                            [&](auto codes, Index group, int first_quad) LOWERING_INLINED {
                              codes.read_terms(ByteDots<kBits>::kShift, terms[group]);
                              for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
                                LOWERING_UNROLL for (int quad = 0; quad < kGroupDepth / 4; ++quad) {
                                  write(quads[group][quad] + lane, codes(first_quad + quad, lane));
                                }
                              }
                            });
    }
  }

  template <int kRows>
  LOWERING_INLINE void add(float* sums, const ByteRow<kBits>* rows, Index group) const {
    const uint8_t* lines = reinterpret_cast<const uint8_t*>(quads[group]);
    add_group_product<kRows, 8>(sums, rows, group, lines, 0, terms[group]);
  }
};

template <int kBits>
void add_block(const QuantizedProblem& p, const RoundedInput<kBits>& input, const Block& b) {
  const UnpackedBlock<kBits> block(p.weight, b);
  const Index first = b.start / kBlockDepth * p.tokens + b.first_token;
  const ByteRow<kBits>* rows = input.rows + first;
  const Upcoming next_block{stored_at(p.weight, b.panel, b.start + b.depth), 64};
  const Index lines = divide_up(kBlockDepth / kRunDepth * run_bytes(p.weight), 64);
  for (Index row = 0, fetched = 0; row < b.tokens; row += kTileRows) {
    while (fetched * b.tokens < (row + kTileRows) * lines) next_block.fetch(fetched++);
    with_constant<kTileRows>(b.tokens - row, [&]<int kRows>() LOWERING_APART {
      const Upcoming next_rows{rows + row + kTileRows, kTileRows * sizeof(*rows) / block.kGroups};
      for (Index group = 0; group < block.groups; ++group) {
        next_rows.fetch_lines(group);
        block.template add<kRows>(b.sums[row], rows + row, group);
      }
    });
  }
  for (Index row = 0; row < b.tokens; ++row) {
    for (uint32_t coarse = input.coarse[first + row]; coarse; coarse &= coarse - 1) {
      block.template add<1>(b.sums[row], input.remainders + first + row, __builtin_ctz(coarse));
    }
  }
}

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

template <int kBits>
void quantized_linear_in(const QuantizedProblem& p, const Workers& workers) {
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  if (ByteDots<kBits>::kSlowerThanPairs && p.tokens >= 4 * kFewestPairRows) {
    auto read = [&](const Block& b, float* floats) {
      dequantize<kBits>(p.weight, b.panel, b.start, b.depth, 0, kPanelWidth, floats);
      return floats;
    };
    auto next = [&](const Block& b) {
      return Upcoming{stored_at(p.weight, b.panel, b.start + b.depth),
                      run_bytes(p.weight) / kRunDepth};
    };
    return multiply_in_pairs(p, workers, read, next);
  }
#endif
  const RoundedInput<kBits> input(p, workers);
  if (p.tokens > kMostStepTokens) {
    return multiply_in_blocks(p, workers, [&](const Block& block) { add_block(p, input, block); });
  }
  multiply_in_streams(p, workers, [&](const Streams& streams) {
    // Codes are unpacked in registers here, which leaves room for fewer rows.
    p.tokens == 1 ? add_streams<kBits, 1>(p, input, streams)
                  : add_streams<kBits, 4>(p, input, streams);
  });
}

void quantized_linear(const QuantizedProblem& p, const Workers& workers) {
  if (p.tokens > 0)
    with_bits(p.weight, [&]<int kBits>() { quantized_linear_in<kBits>(p, workers); });
}

void quantized_embedding(const EmbeddingProblem<QuantizedPanels>& p, const Workers& workers) {
  const Index width = p.table.depth;
  with_bits(p.table, [&]<int kBits>() {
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
