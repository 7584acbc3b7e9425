// Matrix products and embeddings on quantized panels.
#pragma once

#include "byte_product.h"
#include "panel_tasks.h"

namespace lowering {
namespace {

template <class Work>
void with_bits(const QuantizedPanels& panels, Work work) {
  if (panels.bits == 4) return work.template operator()<4>();
  if (panels.bits == 5) return work.template operator()<5>();
  if (panels.bits == 6) return work.template operator()<6>();
  work.template operator()<8>();
}

template <int kBits>
void multiply_in_bytes(const LinearProblem<QuantizedPanels>& p, const Workers& workers) {
  using Row = ByteRow<kBits>;
  constexpr Index kMostPackedRows = 2, kRows = ByteDots<kBits>::kRows;
  constexpr uint32_t kEveryGroup = ~0u;
  const Index count = divide_up(p.weight.depth, kBlockDepth) * p.tokens;
  Row* all_rows = scratch<Row>(Scratch::kShared, 2 * count);  // the remainders come second
  uint32_t* all_coarse = scratch<uint32_t>(Scratch::kStaging, count);
  round_blocks(p, workers, [&](const float* x, Index depth, Index i) {
    all_coarse[i] = round_to_bytes(x, depth, all_rows[i], all_rows[count + i]);
  });

  const Index run_bytes = p.weight.span_bytes * kRunDepth / p.weight.span;
  multiply(p, workers, [&](const Block& b) {
    const Index first = b.start / kBlockDepth * p.tokens + b.first_token;
    const Row* rows = all_rows + first;
    const QuantizedBlock<kBits> block(p.weight, b.panel, b.start);
    const PackedCodes<kBits> packed{block.runs};
    if (b.tokens <= kMostPackedRows) {
      const Upcoming upcoming{block.runs[0] + kFetchAhead, run_bytes};
      with_constant<kMostPackedRows>(b.tokens, [&]<int kHeight>() {
        add_byte_product<kHeight>(b.sums.data, rows, block, packed, kEveryGroup, upcoming);
      });
    } else {
      const UnpackedCodes<kBits> codes(block);
      // The first tile fetches the next block of weights, and the others the next tile of rows.
      Upcoming upcoming{block.runs[0] + block.run_count * run_bytes, run_bytes};
      for (Index row = 0; row < b.tokens; row += kRows) {
        with_constant<kRows>(b.tokens - row, [&]<int kHeight>() {
          add_byte_product<kHeight>(b.sums[row], rows + row, block, codes, kEveryGroup, upcoming);
        });
        upcoming = {rows + row + 2 * kRows, kRows * sizeof(Row) / kBlockRuns};
      }
    }
    for (Index row = 0; row < b.tokens; ++row) {
      if (const uint32_t coarse = all_coarse[first + row]) {
        add_byte_product<1>(b.sums[row], rows + count + row, block, packed, coarse, {});
      }
    }
    if (p.weight.offsets) {
      add_float_product(b.sums, {rows->totals, sizeof(Row) / sizeof(float)}, b.tokens,
                        block.offsets[0], b.depth / block.kGroupDepth, {rows, 0});
    }
  });
}

void quantized_linear(const LinearProblem<QuantizedPanels>& p, const Workers& workers) {
  if (p.tokens == 0) return;
  with_bits(p.weight, [&]<int kBits>() { multiply_in_bytes<kBits>(p, workers); });
}

template <int kBits>
void dequantize_row(const QuantizedPanels& table, Index id, float* output) {
  const Index row = id % kPanelWidth, lane = row % kLanes;
  for (Index start = 0; start < table.depth; start += kBlockDepth) {
    const QuantizedBlock<kBits> block(table, id / kPanelWidth, start);
    for (Index k = 0; k < block.run_count * kRunDepth; k += 4) {
      const uint8_t* lines = block.runs[k / kRunDepth] + 4 * (row - lane);
      const uint32_t quad = read_quad<kBits>(lines, k / 4 % kRunQuads)[lane];
      const Index group = k / block.kGroupDepth;
      for (int i = 0; i < 4; ++i) {
        const int centred = static_cast<int>(quad >> 8 * i & 255) - (1 << (kBits - 1));
        output[start + k + i] =
            centred * block.scales[group][row] + (table.offsets ? block.offsets[group][row] : 0);
      }
    }
  }
}

void quantized_embedding(const EmbeddingProblem<QuantizedPanels>& p, const Workers& workers) {
  with_bits(p.table, [&]<int kBits>() {
    for_each_row(workers, p.tokens, p.table.depth, [&](Index token) {
      dequantize_row<kBits>(p.table, p.ids[token], p.output + token * p.table.depth);
    });
  });
}

}  // namespace
}  // namespace lowering
