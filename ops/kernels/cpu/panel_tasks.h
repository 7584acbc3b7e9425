// How a matrix product is shared among threads, whatever the weights' type.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

constexpr Index kMostTaskTokens = 512;
constexpr Index kFetchAhead = 4096;  // bytes

// One step of a task: `tokens` rows of x from channel `start` on, times that part of one panel.
struct Block {
  Rows<float> sums;
  Index first_token, tokens, panel, start, depth;
};

// A task is one panel and a run of tokens. It goes down the panel a block at a time, so that the
// block stays in the first-level cache while the tokens pass by.
template <class Weight, class AddBlock>
void multiply(const LinearProblem<Weight>& p, const Workers& workers, AddBlock add_block) {
  const Index depth = p.weight.depth, panels = divide_up(p.weight.rows, kPanelWidth);
  const Index runs = divide_up(p.tokens, kMostTaskTokens), run_tokens = divide_up(p.tokens, runs);
  workers.for_each(runs * panels, [&](Index task) {
    const Index first = task / panels * run_tokens, panel = task % panels;
    const Index tokens = least(run_tokens, p.tokens - first), column = panel * kPanelWidth;
    const Rows<float> sums{scratch<float>(Scratch::kTask, tokens * kPanelWidth), kPanelWidth};
    std::memset(sums.data, 0, tokens * kPanelWidth * sizeof(float));
    for (Index start = 0; start < depth; start += kBlockDepth) {
      add_block(Block{sums, first, tokens, panel, start, least(kBlockDepth, depth - start)});
    }
    const Rows<float> output{p.output + first * p.weight.rows + column, p.weight.rows};
    for (Index token = 0; token < tokens; ++token) {
      convert(sums[token], output[token], least(kPanelWidth, p.weight.rows - column));
    }
  });
}

// Calls round(x, depth, index) for each token's blocks. Indices run [block, token].
template <class Weight, class Round>
void round_blocks(const LinearProblem<Weight>& p, const Workers& workers, Round round) {
  const Index depth = p.weight.depth;
  for_each_row(workers, p.tokens, depth, [&](Index token) {
    for (Index start = 0, i = token; start < depth; start += kBlockDepth, i += p.tokens) {
      round(p.x + token * depth + start, least(kBlockDepth, depth - start), i);
    }
  });
}

}  // namespace
}  // namespace lowering
