// Attention over a cache: append the new keys, and share the queries out among the threads.
#pragma once

#include "attend.h"

namespace lowering {
namespace {

constexpr Index kTileQueryRows = 192;
// A step has one tile for each cached head, too few to share evenly, so its keys are split into
// spans as well. Spans and blocks start at fixed columns. A token's result is then the same to the
// bit, whether it comes alone or with guesses after it.
constexpr Index kSpanKeys = 2 * kKeyBlock;

// `head` counts through the batch.
template <class T>
T* slot_of(void* half, const Cache& cache, Index head, Index column) {
  return static_cast<T*>(half) + (head * cache.slots + column % cache.slots) * cache.head_width;
}

template <class T>
void append(const AttentionProblem& p, const Cache& cache, const Workers& workers) {
  const Index kept = least(p.appended, cache.slots), width = cache.heads * cache.head_width;
  for_each_row(workers, cache.batch * kept, 2 * width, [&](Index i) {
    const Index sequence = i / kept, age = i % kept + 1, column = p.columns - age;
    for (Index h = 0, head = sequence * cache.heads; h < cache.heads; ++h, ++head) {
      const Index from = ((sequence + 1) * p.appended - age) * width + h * cache.head_width;
      convert(p.new_keys + from, slot_of<T>(cache.keys, cache, head, column), cache.head_width);
      convert(p.new_values + from, slot_of<T>(cache.values, cache, head, column), cache.head_width);
    }
  });
}

// A ring of `slots` slots, holding the columns of p.cache that the new tokens can still see.
template <class T>
Cache widened(const AttentionProblem& p, Index slots) {
  Cache wide = p.cache;
  const Index heads = wide.batch * wide.heads, size = heads * slots * wide.head_width;
  wide.slots = slots;
  wide.keys = scratch<T>(Scratch::kStaging, 2 * size);
  wide.values = static_cast<T*>(wide.keys) + size;
  for (Index head = 0; head < heads; ++head) {
    for (Index column = p.columns - slots; column < p.columns - p.appended; ++column) {
      for (void* Cache::*half : {&Cache::keys, &Cache::values}) {
        std::memcpy(slot_of<T>(wide.*half, wide, head, column),
                    slot_of<T>(p.cache.*half, p.cache, head, column), wide.head_width * sizeof(T));
      }
    }
  }
  return wide;
}

template <class T>
void attend_all(const AttentionProblem& p, const Cache& cache, const Workers& workers) {
  const Index heads = cache.batch * cache.heads, head_width = cache.head_width;
  const bool step = p.queries <= kMostStepTokens;
  const Index tile_tokens = step ? p.queries : least(p.queries, most(1, kTileQueryRows / p.group));
  const Index tiles = divide_up(p.queries, tile_tokens), tile_rows = tile_tokens * p.group;
  const Index span_keys = step ? kSpanKeys : p.columns;
  const Index first_span = most(0, p.columns - p.queries - p.reach + 1) / span_keys;
  const Index spans = divide_up(p.columns, span_keys) - first_span;
  const Index attended_floats = Attended::floats(tile_rows, head_width);
  float* parts = scratch<float>(Scratch::kShared, spans > 1 ? heads * spans * attended_floats : 0);

  // Where a tile's row lies in the query and in the output.
  auto place = [&](Index head, Index first_token, Index row) {
    const Index token = head / cache.heads * p.queries + first_token + row / p.group;
    return ((token * cache.heads + head % cache.heads) * p.group + row % p.group) * head_width;
  };
  auto finish = [&](float* memory, Index head, Index first_token, Index rows) {
    for (Index row = 0; row < rows; ++row) {
      finish_row(memory, spans, rows, head_width, row, p.output + place(head, first_token, row));
    }
  };

  workers.for_each(heads * tiles * spans, [&](Index task) {
    // Later tiles see more keys, so they go first.
    const Index head = task / spans / tiles, tile = tiles - 1 - task / spans % tiles;
    const Index first_token = tile * tile_tokens, first_query = p.columns - p.queries + first_token;
    const Index tokens = least(tile_tokens, p.queries - first_token), rows = tokens * p.group;
    const Index work_floats = attend_scratch_floats(rows, head_width);
    float* work = scratch<float>(Scratch::kTask, work_floats + attended_floats + rows * head_width);
    float* memory = spans > 1 ? parts + task * attended_floats : work + work_floats;
    float* queries = work + work_floats + attended_floats;

    const float scale = 1 / __builtin_sqrtf(head_width);
    for (Index row = 0; row < rows; ++row) {
      const float* query = p.query + place(head, first_token, row);
      for_each_vector(head_width, [&](Index i, Index n) {
        store(queries + row * head_width + i, load(query + i, n) * scale, n);
      });
    }
    const Index begin = (first_span + task % spans) * span_keys;
    attend<T>({queries, first_query, tokens, p.group, slot_of<T>(cache.keys, cache, head, 0),
               slot_of<T>(cache.values, cache, head, 0), p.mask + head / cache.heads * p.columns,
               cache.slots, head_width, p.reach, most(begin, first_query - p.reach + 1),
               least(begin + span_keys, first_query + tokens), step},
              Attended(memory, rows, head_width), work);
    if (spans == 1) finish(memory, head, first_token, rows);
  });

  if (spans == 1) return;
  for_each_row(workers, heads, spans * attended_floats, [&](Index head) {
    finish(parts + head * spans * attended_floats, head, 0, tile_rows);
  });
}

template <class T>
void attention_in(const AttentionProblem& p, const Workers& workers) {
  // A chunk longer than a ring's spare slots would overwrite keys that its first queries need.
  const Index needed = least(p.columns, p.appended + p.reach - 1);
  const bool widen = p.queries > 0 && needed > p.cache.slots;
  const Cache visible = widen ? widened<T>(p, needed) : p.cache;
  if (widen) append<T>(p, visible, workers);
  append<T>(p, p.cache, workers);
  if (p.queries > 0) attend_all<T>(p, visible, workers);
}

void attention(const AttentionProblem& p, const Workers& workers) {
  if (p.cache.batch == 0) return;
  if (p.cache.type == Type::kFloat16) return attention_in<Float16>(p, workers);
  attention_in<float>(p, workers);
}

}  // namespace
}  // namespace lowering
