// A prompt's queries, keys, weights and values as pairs of 16-bit integers.
//
// Queries and keys are scaled by their lengths, as pair_product.h describes. Weights reach 2^14,
// and the magnitudes of a channel's values add up to less than 2^17, so those sums fit in 31 bits
// too.
#pragma once

#include "key_blocks.h"
#include "pair_product.h"

namespace lowering {
namespace {

constexpr float kTopWeight = 16000, kValueBudget = 130000;
// A score is off by about 1e-5 of the product of the two lengths. Past this it is left in float32.
constexpr float kMostLengthProduct = 400;

// The largest of a length and those that have these steps, or infinity if any is not a number.
LOWERING_INLINE float longest_of(float length, Floats steps) {
  return largest(
      larger(splat(length), steps == steps ? steps * kBlockLength : splat(__builtin_inff())));
}

// queries[head_width, kPanelWidth] -> pairs[pair_count, kPanelWidth]. Gives the longest's length.
inline float round_queries(const float* queries, Index width, int32_t* pairs, float* sizes) {
  float longest = 0;
  for (Index lane = 0; lane < kPanelWidth; lane += kLanes) {
    auto at = [&](Index k) {
      return k < width ? load(queries + k * kPanelWidth + lane) : Floats{};
    };
    Floats squares = splat(1e-20f);  // a step is never zero, as it multiplies hidden scores
    for (Index k = 0; k < width; ++k) squares += at(k) * at(k);
    const Steps steps(squares);
    for (Index pair = 0; pair < pair_count(width); ++pair) {
      const Index k = pair + (pair & -kLanes);
      write(pairs + pair * kPanelWidth + lane,
            pair_up(at(k) * steps.inverse, at(k + kLanes) * steps.inverse));
    }
    store(sizes + lane, steps.size);
    longest = longest_of(longest, steps.size);
  }
  return longest;
}

struct RoundedBlock {
  int32_t* keys;    // [key, pair of channels]
  int32_t* values;  // [pair of keys, channel]
  float *key_steps, *value_steps;
  float longest_key = 0;

  void fill(const KeyBlock<float>& block, Index width) {
    longest_key = 0;
    for (Index key = 0; key < block.count; key += kLanes) round_keys(block, key, width);
    if (block.count < kKeyBlock) return;
    for_each_vector(width, [&](Index channel, Index n) LOWERING_INLINED {
      auto at = [&](Index key) { return load(block.values + key * width + channel, n); };
      Floats even{}, odd{}, top{};
      for (Index key = 0; key < kKeyBlock; key += 2) {
        even += magnitude(at(key)), odd += magnitude(at(key + 1));
        top = larger(top, larger(magnitude(at(key)), magnitude(at(key + 1))));
      }
      const Floats step = larger(top / 32767, (even + odd) / kValueBudget);
      const Floats inverse = step > 0 ? 1.0f / step : Floats{};
      for (Index key = 0; key < kKeyBlock; key += 2) {
        write(values + key / 2 * round_up(width, kLanes) + channel,
              pair_up(at(key) * inverse, at(key + 1) * inverse));
      }
      store(value_steps + channel, step);
    });
  }

 private:
  LOWERING_INLINE void round_keys(const KeyBlock<float>& block, Index first, Index width) {
    auto row = [&](int i) { return block.keys + least(first + i, block.count - 1) * width; };
    Floats squares[kLanes] = {};
    for_each_vector(width, [&](Index channel, Index n) LOWERING_INLINED {
      LOWERING_UNROLL for (int i = 0; i < kLanes; ++i) {
        squares[i] += load(row(i) + channel, n) * load(row(i) + channel, n);
      }
    });
    const Steps steps(sums_of(squares));
    store(key_steps + first, steps.size);
    longest_key = longest_of(longest_key, steps.size);
    for (int i = 0; i < kLanes; ++i) {
      round_pairs(row(i), width, splat(steps.inverse[i]), keys + (first + i) * pair_count(width));
    }
  }
};

// One vector's columns of scores[kKeyBlock, kPanelWidth] -> pairs of weights in their first half.
// Gives the weights' sum.
LOWERING_INLINE Floats round_weights(float* scores, Floats factor, Floats top) {
  constexpr float kToBits = 1.44269504f, kRounder = 3 << 22;
  const Floats slope = factor * kToBits, shift = top * kToBits;
  auto weight = [&](Index key) LOWERING_INLINED {
    // 2^x is 2^n times a polynomial in the rest, which is good to 4e-6.
    const Floats x = larger(load(scores + key * kPanelWidth) * slope - shift, splat(-60));
    const Floats whole = x + kRounder, rest = x - (whole - kRounder);
    Floats series = splat(0.00957010f * kTopWeight);
    for (float term : {0.05591786f, 0.24024745f, 0.69312181f, 0.99999926f}) {
      series = series * rest + term * kTopWeight;
    }
    return (Floats)((Ints)series + ((Ints)whole << 23));
  };
  Floats total{};
  _Pragma("GCC unroll 2") for (Index key = 0; key < kKeyBlock; key += 2) {
    const Floats first = weight(key), second = weight(key + 1);
    total += first + second;
    write(scores + key / 2 * kPanelWidth, nearest(first) | nearest(second) << 16);
  }
  return total;
}

}  // namespace
}  // namespace lowering
