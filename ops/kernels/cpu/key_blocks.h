// The part of a cache that one task of attention reads, and the blocks that it goes through it in.
#pragma once

#include "cache_codes.h"
#include "float_product.h"

namespace lowering {
namespace {

constexpr Index kKeyBlock = 128;

// Where a head's key or value for this column lies in its half of the pool.
Index offset_of(const Cache& cache, Index head, Index column) {
  const Index slot = column % cache.slots, page = cache.pages[slot / cache.page_slots];
  return ((page * cache.heads + head) * cache.page_slots + slot % cache.page_slots) *
         cache.row_size;
}

// A run of tokens against a span of one head's keys. Its rows are the tokens times the query heads
// that share that head, so each key is read once for all of them.
struct Span {
  const float* query;                // the first row; see `place`
  Index first_query, tokens, group;  // the first query's column
  const Cache& cache;
  const int64_t* mask;  // [columns], or null
  Index head, head_width, reach;
  Index begin, end;  // columns
  float cap;         // of the scores, or 0

  Index rows() const { return tokens * group; }
  // Where a row lies in the query or the output, from the first one.
  Index place(Index row) const {
    return (row / group * cache.heads * group + row % group) * head_width;
  }
};

// Columns that lie together in one page.
template <class T>
struct KeyBlock {
  const T *keys, *values;  // [count, row_size]
  const T *next_keys, *next_values;
  Index column, count;
};

template <class T, class Work>
LOWERING_INLINE void for_each_key_block(const Span& s, Work work) {
  const T *keys = static_cast<T*>(s.cache.keys), *values = static_cast<T*>(s.cache.values);
  Index next = offset_of(s.cache, s.head, s.begin);
  for (Index column = s.begin, count; column < s.end; column += count) {
    const Index left_in_page = s.cache.page_slots - column % s.cache.page_slots, at = next;
    count = least(least(kKeyBlock - column % kKeyBlock, s.end - column), left_in_page);
    next = offset_of(s.cache, s.head, column + count);
    work(KeyBlock<T>{keys + at, values + at, keys + next, values + next, column, count});
  }
}

}  // namespace
}  // namespace lowering
