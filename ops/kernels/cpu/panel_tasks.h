// How matrix products are shared among threads and finished, whatever the weights' type.
#pragma once

#include "float_product.h"
#include "rowwise.h"

namespace lowering {
namespace {

// The same problem, on an input that has already been through its norm.
template <class Weight>
LinearProblem<Weight> normalized(LinearProblem<Weight> p, const Workers& workers) {
  if (!p.norm_scale) return p;
  float* x = scratch<float>(Scratch::kNormalized, p.tokens * p.depth);
  rms_norm({p.x, p.norm_scale, x, p.tokens, p.depth, p.epsilon}, workers);
  p.x = x, p.norm_scale = nullptr;
  return p;
}

// Some tokens' part of an output, one panel wide.
struct Patch {
  Index matrix, panel, first_token, tokens;
};

// Writes a patch from its sums[tokens, kPanelWidth]. A gated one also has the `up` matrix's.
template <class Weight>
void finish(const LinearProblem<Weight>& p, Patch patch, const float* sums, const float* up) {
  const Index rows = p.weights[patch.matrix].rows, column = patch.panel * kPanelWidth;
  for (Index token = 0; token < patch.tokens; ++token) {
    const Index from = token * kPanelWidth, to = (patch.first_token + token) * rows + column;
    for_each_vector(least(kPanelWidth, rows - column), [&](Index i, Index n) LOWERING_INLINED {
      Floats values = load(sums + from + i);
      if (p.gated) values = gated_unit(values, load(up + from + i), p.gelu);
      if (p.residual) values += load(p.residual + to + i, n);
      store(p.outputs[patch.matrix] + to + i, values, n);
    });
  }
}

template <class Weight>
LOWERING_INLINE void fetch(const LinearProblem<Weight>& p, Patch patch) {
  const Index rows = p.weights[patch.matrix].rows;
  for (Index token = patch.first_token; token < patch.first_token + patch.tokens; ++token) {
    for (Index i = 0; i < kPanelWidth; i += 16) {
      const Index at = token * rows + patch.panel * kPanelWidth + i;
      __builtin_prefetch(p.outputs[patch.matrix] + at, 1, 2);
      if (p.residual) __builtin_prefetch(p.residual + at, 0, 2);
    }
  }
}

// Runs the tasks of all the outputs together. An output of so many panels has `count(panels)`, and
// each is work(matrix, panels, task).
template <class Weight, class Count, class Work>
void for_each_task(const LinearProblem<Weight>& p, const Workers& workers, Count count, Work work) {
  Index panels[p.kMostMatrices], ends[p.kMostMatrices], total = 0;
  for (Index matrix = 0; matrix < p.count - p.gated; ++matrix) {
    panels[matrix] = divide_up(p.weights[matrix].rows, kPanelWidth);
    ends[matrix] = total += count(panels[matrix]);
  }
  workers.for_each(total, [&](Index task) {
    Index matrix = 0;
    while (task >= ends[matrix]) ++matrix;
    work(matrix, panels[matrix], task - (matrix ? ends[matrix - 1] : 0));
  });
}

// With few tokens the time goes on reading weights, and a core reads several streams at once faster
// than one. So a task takes turns among panels that lie far apart, and the next task goes on from
// where they end.
struct Streams {
  float* sums;  // [count, tokens, kPanelWidth]
  Index first_panel, panel_step, count;
};

// For one or two streams of codes. While a block of each is computed, this asks for the next block
// of both, a share for each run of columns.
template <int kLines>
class Lookahead {
 public:
  Lookahead(const Streams& streams, Index stride, Index run_bytes)
      : pace_(run_bytes / streams.count), other_(streams.count > 1 ? stride : pace_ / 2) {}

  LOWERING_INLINE void start(const uint8_t* next_block) { at_ = next_block; }
  LOWERING_INLINE void operator()() {
    LOWERING_UNROLL for (int line = 0; line < kLines; ++line) {
      __builtin_prefetch(at_ + 64 * line), __builtin_prefetch(at_ + other_ + 64 * line);
    }
    at_ += pace_;
  }

 private:
  const uint8_t* at_ = nullptr;
  Index pace_, other_;
};

template <Index kMostStreams, class Weight, class AddStreams>
void multiply_in_streams(const LinearProblem<Weight>& p, const Workers& workers, AddStreams add) {
  auto tasks_for = [](Index panels) {
    return least(panels, round_up(divide_up(panels, kMostStreams), 2));
  };
  for_each_task(p, workers, tasks_for, [&](Index matrix, Index panels, Index task) {
    const Index step = tasks_for(panels), count = divide_up(panels - task, step);
    const Index floats = p.tokens * kPanelWidth, all = (1 + p.gated) * count * floats;
    float *sums = scratch<float>(Scratch::kTask, all), *up = sums + count * floats;
    std::memset(sums, 0, all * sizeof(float));
    add(p.weights[matrix], Streams{sums, task, step, count});
    if (p.gated) add(p.weights[1], Streams{up, task, step, count});
    for (Index i = 0; i < count; ++i) {
      finish(p, {matrix, task + i * step, 0, p.tokens}, sums + i * floats, up + i * floats);
    }
  });
}

// An input is cut into blocks along its depth, and into tiles of kRows tokens. Its rounded blocks
// are stored in the order [tile, block, token], in which the products read them.
template <Index kRows>
struct Tiling {
  Index tokens, depth, block_depth = kBlockDepth, blocks = divide_up(depth, block_depth);

  Index size() const { return round_up(tokens, kRows) * blocks; }
  Index place(Index token, Index block) const {
    return (token / kRows * blocks + block) * kRows + token % kRows;
  }
  Index depth_of(Index block) const { return least(block_depth, depth - block * block_depth); }

  // Calls round(values, depth, place) for each block of each token.
  template <class Round>
  void for_each_block(const float* x, const Workers& workers, Round round) const {
    for_each_row(workers, tokens, depth, [&](Index token) {
      for (Index block = 0; block < blocks; ++block) {
        round(x + token * depth + block * block_depth, depth_of(block), place(token, block));
      }
    });
  }
};

// With many tokens a task is one or two panels and a run of tokens. It prepares a chunk of their
// blocks, which stays in the second-level cache while the tiles pass by. A Product has:
//
//   kRows, kChunkBlocks, tiling    the tokens in a tile, the blocks in a chunk, and the Tiling
//   stored(weight, panel, block)   where a block lies. A panel's blocks follow one another
//   prepare(weight, panel, block, Prepared&)
//   add(Prepared, block, first_token, tokens, sums)
constexpr Index kMostTaskTokens = 512, kFewestPanelsToPair = 64;

template <class Weight, class Product>
void multiply_in_blocks(const LinearProblem<Weight>& p, const Workers& workers,
                        const Product& product) {
  constexpr Index kRows = Product::kRows, kChunk = Product::kChunkBlocks;
  constexpr Index kTileFloats = kRows * kPanelWidth;
  const Index blocks = product.tiling.blocks;
  const Index run_tokens =
      round_up(divide_up(p.tokens, divide_up(p.tokens, kMostTaskTokens)), kRows);
  const Index runs = divide_up(p.tokens, run_tokens);
  auto step_for = [&](Index panels) { return panels >= kFewestPanelsToPair && !p.gated ? 2 : 1; };
  auto tasks_for = [&](Index panels) { return runs * divide_up(panels, step_for(panels)); };

  for_each_task(p, workers, tasks_for, [&](Index matrix, Index panels, Index task) {
    const Index step = step_for(panels), each = divide_up(panels, step);
    const Index first_token = task / each * run_tokens, first_panel = task % each * step;
    const Index tokens = least(run_tokens, p.tokens - first_token),
                tiles = divide_up(tokens, kRows);
    const Index count = p.gated ? 2 : least(step, panels - first_panel);
    auto weight = [&](Index i) -> const Weight& { return p.weights[p.gated ? i : matrix]; };
    auto panel = [&](Index i) { return first_panel + (p.gated ? 0 : i); };
    auto* prepared = scratch<typename Product::Prepared>(Scratch::kPrepared, count * kChunk);
    float* all_sums = scratch<float>(Scratch::kTask, tiles * count * kTileFloats);

    for (Index first = 0; first < blocks; first += kChunk) {
      const Index length = least(kChunk, blocks - first);
      const bool last = first + length == blocks;
      // The next chunk is fetched meanwhile. After the last comes the next task's first.
      const char* next[2];
      for (Index i = 0; i < count; ++i) {
        for (Index b = 0; b < length; ++b) {
          product.prepare(weight(i), panel(i), first + b, prepared[i * kChunk + b]);
        }
        next[i] = last ? product.stored(weight(i), panel(i) + step, 0)
                       : product.stored(weight(i), panel(i), first + length);
      }
      const Index bytes =
          product.stored(weight(0), 0, least(kChunk, blocks)) - product.stored(weight(0), 0, 0);
      const Index share = round_up(divide_up(bytes, tiles * length), 64);

      for (Index tile = 0; tile < tiles; ++tile) {
        const Index token = first_token + tile * kRows,
                    height = least(kRows, tokens - tile * kRows);
        float* sums = all_sums + (blocks > kChunk ? tile * count * kTileFloats : 0);
        for (Index i = 0; i < count && first == 0; ++i) clear<kTileFloats>(sums + i * kTileFloats);
        for (Index i = 0; i < count - p.gated && last; ++i)
          fetch(p, {matrix, panel(i), token, height});
        for (Index i = 0; i < count; ++i) {
          for (Index b = 0; b < length; ++b, next[i] += share) {
            fetch_far(next[i], share);
            product.add(prepared[i * kChunk + b], first + b, token, height, sums + i * kTileFloats);
          }
        }
        for (Index i = 0; i < count - p.gated && last; ++i) {
          finish(p, {matrix, panel(i), token, height}, sums + i * kTileFloats, sums + kTileFloats);
        }
      }
    }
  });
}

}  // namespace
}  // namespace lowering
