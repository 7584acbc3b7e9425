// How a matrix product is shared among threads, whatever the weights' type.
#pragma once

#include "float_product.h"

namespace lowering {
namespace {

template <class Weight>
void write_sums(const LinearProblem<Weight>& p, const float* sums, Index first_token, Index tokens,
                Index panel) {
  const Index column = panel * kPanelWidth, width = least(kPanelWidth, p.weight.rows - column);
  const Rows<float> output{p.output + first_token * p.weight.rows + column, p.weight.rows};
  for (Index token = 0; token < tokens; ++token, sums += kPanelWidth) {
    __builtin_prefetch(output[token + 16], 1), __builtin_prefetch(output[token + 16] + 16, 1);
    convert(sums, output[token], width);
  }
}

float* zeroed_sums(Index rows) {
  float* sums = scratch<float>(Scratch::kTask, rows * kPanelWidth);
  std::memset(sums, 0, rows * kPanelWidth * sizeof(float));
  return sums;
}

// With few tokens the time goes on reading weights, and a core reads several streams at once much
// faster than one. So a task takes turns among panels that lie far apart, and the next task goes on
// from where they end.
constexpr Index kMostStreams = 4;

struct Streams {
  float* sums;  // [count, tokens, kPanelWidth]
  Index first_panel, panel_step, count;
};

template <class Weight, class AddStreams>
void multiply_in_streams(const LinearProblem<Weight>& p, const Workers& workers, AddStreams add) {
  const Index panels = divide_up(p.weight.rows, kPanelWidth);
  const Index tasks = least(panels, round_up(divide_up(panels, kMostStreams), 2));
  workers.for_each(tasks, [&](Index task) {
    const Index count = divide_up(panels - task, tasks);
    float* sums = zeroed_sums(count * p.tokens);
    add(Streams{sums, task, tasks, count});
    for (Index i = 0; i < count; ++i) {
      write_sums(p, sums + i * p.tokens * kPanelWidth, 0, p.tokens, task + i * tasks);
    }
  });
}

// With many tokens a task is one panel and a run of them. It goes down the panel a block at a time,
// so that the block stays in the first-level cache while the tokens pass by.
constexpr Index kMostTaskTokens = 512;

struct Block {
  Rows<float> sums;
  Index first_token, tokens, panel, start, depth;
};

template <class Weight, class AddBlock>
void multiply_in_blocks(const LinearProblem<Weight>& p, const Workers& workers, AddBlock add) {
  const Index depth = p.weight.depth, panels = divide_up(p.weight.rows, kPanelWidth);
  const Index runs = divide_up(p.tokens, kMostTaskTokens), run_tokens = divide_up(p.tokens, runs);
  workers.for_each(runs * panels, [&](Index task) {
    const Index first = task / panels * run_tokens, panel = task % panels;
    const Index tokens = least(run_tokens, p.tokens - first);
    const Rows<float> sums{zeroed_sums(tokens), kPanelWidth};
    for (Index start = 0; start < depth; start += kBlockDepth) {
      add(Block{sums, first, tokens, panel, start, least(kBlockDepth, depth - start)});
    }
    write_sums(p, sums.data, first, tokens, panel);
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
