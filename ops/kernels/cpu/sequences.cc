#include "sequences.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "../operands.h"

namespace lowering {
namespace {

// The cache is updated in place when the caller binds one buffer as both past and present.
Tensor carried_over(const Call& call, size_t output, std::string_view name) {
  const Tensor past = call.input(name, 4), present = call.output(output, past.shape, past.type);
  const Index bytes = past.shape.size() * past.value_bytes();
  if (present.data != past.data && bytes) std::memcpy(present.data, past.data, bytes);
  return present;
}

}  // namespace

std::span<const SequenceRow> sequence_table(const Call& call, std::string_view name,
                                            const Tensor& x) {
  const Tensor input = call.input(name, 2);
  call.require(input.shape[1] == kSequenceFields, "four numbers for each sequence");
  const std::span table(static_cast<const SequenceRow*>(input.data), input.shape[0]);
  Index left = x.shape[1];
  for (const SequenceRow& row : table) {
    call.require(0 <= row.tokens && row.tokens <= left, "sequences that share out the tokens");
    call.require(row.tokens <= row.length && row.length < Index{1} << 40,
                 "lengths that cover the new tokens");
    left -= row.tokens;
  }
  call.require(table.empty() || (x.shape[0] == 1 && left == 0),
               "one row of tokens, which the sequences share out");
  return table;
}

Sequences Sequences::reading(const Call& call, Caches caches) {
  Sequences all(call, call.input("keys", 4), call.input("values", 4), caches);
  if (caches == Caches::kRounded) {
    all.use_codes(call.input("key_codes", 4), call.input("value_codes", 4));
  }
  all.add_sequences();
  for (const Sequence& s : all.sequences_) {
    call.require(s.columns <= s.cache.slots, "a key for each column");
  }
  return all;
}

Sequences Sequences::appending(const Call& call, Caches caches) {
  Sequences all(call, carried_over(call, 1, "past_keys"), carried_over(call, 2, "past_values"),
                caches);
  if (caches == Caches::kRounded) {
    all.use_codes(carried_over(call, 3, "past_key_codes"),
                  carried_over(call, 4, "past_value_codes"));
  }
  all.add_sequences();
  all.add_new_keys();
  return all;
}

Sequences Sequences::peeking(const Call& call) {
  Sequences all(call, call.input("past_keys", 4), call.input("past_values", 4), Caches::kPaged);
  all.add_sequences();
  all.add_new_keys();
  return all;
}

AttentionProblem Sequences::problem() const {
  return {sequences_.data(), std::ssize(sequences_), keys_.type, keys_.shape[1], group_,
          head_width_,       call_.real("cap")};
}

Sequences::Sequences(const Call& call, const Tensor& keys, const Tensor& values, Caches caches)
    : call_(call),
      query_(call.input("query", 3)),
      output_(call.output(0, query_.shape)),
      keys_(keys),
      values_(values),
      window_(call.integer("window")),
      group_(query_group(call, query_, keys, values)),
      head_width_(keys.shape[3]) {
  call.require(keys.type == Type::kFloat32 || keys.type == Type::kFloat16,
               "a float32 or float16 cache");
  call.require(window_ >= 0, "a window that is not negative");
  call.require(call.real("cap") >= 0, "a cap that is not negative");
  if (caches != Caches::kPadded) table_ = sequence_table(call, "sequences", query_);
}

void Sequences::use_codes(const Tensor& keys, const Tensor& values) {
  if (table_.empty()) return;
  call_.require(std::ranges::count(kSpans, head_width_), "a head width that can be mixed");
  const Shape pool{keys.shape[0], keys_.shape[1], keys.shape[2], head_width_ + 1};
  call_.require(keys.shape == pool && values.shape == pool, "codes with a step after each head");
  keys_ = keys, values_ = values;
}

void Sequences::add_sequences() { table_.empty() ? add_rows() : add_packed(); }

void Sequences::add_new_keys() {
  const bool packed = !table_.empty();
  const Tensor key = call_.input("key", 3), value = call_.input("value", 3);
  const Index width = keys_.shape[1] * head_width_;
  call_.require(
      key.shape == Shape{query_.shape[0], key.shape[1], width} && value.shape == key.shape,
      "new keys and values with the cache's heads");
  std::span<const SequenceRow> table;
  Index ring_slots = 0;
  if (packed) {
    table = sequence_table(call_, "key_sequences", key);
    call_.require(table.size() == sequences_.size(), "keys for each sequence");
    const Index spare = call_.integer("spare_slots");
    call_.require(0 <= spare && std::max(spare, window_) < Index{1} << 40, "a ring's size");
    if (window_) ring_slots = window_ + spare;
  }
  Index offset = 0;
  for (size_t i = 0; i < sequences_.size(); ++i) {
    Sequence& s = sequences_[i];
    s.appended = packed ? table[i].tokens : key.shape[1];
    s.new_keys = key.floats() + offset;
    s.new_values = value.floats() + offset;
    offset += s.appended * width;
    if (ring_slots && ring_slots < s.cache.slots) {
      s.cache.slots = ((ring_slots - 1) / s.cache.page_slots + 1) * s.cache.page_slots;
    }
    call_.require(s.queries <= s.appended && s.appended <= s.columns,
                  "a new key for each query, and a column for each new key");
    call_.require(s.reach <= s.cache.slots,
                  "a cache allocated in advance, with room for the context or the window");
  }
}

void Sequences::add_rows() {
  const Tensor mask = call_.input("mask", 2);
  const Index batch = query_.shape[0], queries = query_.shape[1], columns = mask.shape[1];
  call_.require(keys_.shape[0] == batch, "one batch size");
  call_.require(mask.shape[0] == batch && queries <= columns, "a mask that covers the queries");
  row_pages_.resize(batch);
  std::iota(row_pages_.begin(), row_pages_.end(), 0);
  for (Index row = 0; row < batch; ++row) {
    add(queries, columns, mask.integers() + row * columns, &row_pages_[row], 1);
  }
}

void Sequences::add_packed() {
  const Tensor pages = call_.input("pages", 2);
  call_.require(pages.shape[0] == std::ssize(table_), "pages for each sequence");
  sequences_.reserve(table_.size());
  const int64_t* first = pages.integers();
  for (const SequenceRow& row : table_) {
    const int64_t *next = first + pages.shape[1], *end = std::find(first, next, -1);
    const auto in_pool = [&](int64_t page) { return 0 <= page && page < keys_.shape[0]; };
    call_.require(std::all_of(first, end, in_pool) && std::count(end, next, -1) == next - end,
                  "pages of the pool, and then only -1");
    add(row.tokens, row.length, nullptr, first, end - first);
    first = next;
  }
}

void Sequences::add(Index queries, Index columns, const int64_t* mask, const int64_t* pages,
                    Index count) {
  const auto [_, heads, page_slots, row_size] = keys_.shape.axes;
  const Index offset = queries_so_far_ * query_.shape[2];
  queries_so_far_ += queries;
  sequences_.push_back(
      {.query = query_.floats() + offset,
       .new_keys = nullptr,
       .new_values = nullptr,
       .cache = {keys_.data, values_.data, pages, heads, page_slots, row_size, count * page_slots},
       .mask = mask,
       .output = output_.floats() + offset,
       .queries = queries,
       .appended = 0,
       .columns = columns,
       .reach = window_ ? std::min(window_, columns) : columns});
}

}  // namespace lowering
