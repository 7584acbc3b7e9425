// The sequences in one run of a node: the rows of a padded batch, or those that a table describes.
#pragma once

#include <vector>

#include "problems.h"

namespace lowering {

// A row of the table `sequences`, as ops/cpu/sequences.py describes.
struct SequenceRow {
  Index tokens, length, wanted, to_follow;
};
constexpr Index kSequenceFields = sizeof(SequenceRow) / sizeof(Index);

// The table in the input `name`, checked against the tokens of x. It is empty for a padded batch.
std::span<const SequenceRow> sequence_table(const Call& call, std::string_view name,
                                            const Tensor& x);

// What an attention op takes: a padded batch, also the tables, or also pools of codes.
enum class Caches { kPadded, kPaged, kRounded };

// The checks between an attention node and its kernel.
class Sequences {
 public:
  static Sequences reading(const Call& call, Caches caches);
  static Sequences appending(const Call& call, Caches caches);
  static Sequences peeking(const Call& call);

  AttentionProblem problem() const;

 private:
  Sequences(const Call& call, const Tensor& keys, const Tensor& values, Caches caches);
  void use_codes(const Tensor& keys, const Tensor& values);
  void add_sequences();
  void add_new_keys();
  void add_rows();
  void add_packed();
  void add(Index queries, Index columns, const int64_t* mask, const int64_t* pages, Index count);

  const Call& call_;
  const Tensor query_, output_;
  Tensor keys_, values_;
  const Index window_, group_, head_width_;
  Index queries_so_far_ = 0;
  std::span<const SequenceRow> table_;  // empty for a padded batch
  std::vector<int64_t> row_pages_;      // in a padded batch, each row's cache is one page
  std::vector<Sequence> sequences_;
};

}  // namespace lowering
