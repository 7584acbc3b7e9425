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

// The checks between an attention node and its kernel. A paged op also has the tables.
class Sequences {
 public:
  static Sequences reading(const Call& call, bool paged);
  static Sequences appending(const Call& call, bool paged);

  AttentionProblem problem() const;

 private:
  Sequences(const Call& call, const Tensor& keys, const Tensor& values, bool paged);
  void add_rows();
  void add_packed(std::span<const SequenceRow> table);
  void add(Index queries, Index columns, const int64_t* mask, const int64_t* pages, Index count);

  const Call& call_;
  const Tensor query_, keys_, values_, output_;
  const Index window_;
  Index group_ = 0, queries_so_far_ = 0;
  bool packed_ = false;
  std::vector<int64_t> row_pages_;  // in a padded batch, each row's cache is one page
  std::vector<Sequence> sequences_;
};

}  // namespace lowering
