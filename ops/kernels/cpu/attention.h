// Attention over caches: append the new keys, and share the queries out among the threads.
//
// Each sequence is divided by its own sizes alone, so its result does not depend on the others.
#pragma once

#include "attend_prompt.h"
#include "attend_step.h"

namespace lowering {
namespace {

constexpr Index kTileQueryRows = 512;
// A step has one tile for each cached head, too few to share evenly, so its keys are split into
// spans as well. Spans and blocks start at fixed columns. A token's result is then the same to the
// bit, whether it comes alone or with guesses after it.
constexpr Index kSpanKeys = 2 * kKeyBlock;

// Amounts of work and of scratch memory. Those of the sequences follow one another.
struct Amounts {
  Index appends, tasks, part_floats, staged_values;
};

// How one sequence's work is divided.
struct Plan {
  Amounts first;
  const float* query;
  Cache visible;  // what its queries read: its own cache, or a wider copy
  bool widened, step;
  Index tile_tokens, tiles, span_keys, first_span, spans, attended_floats;
};

// Plans a sequence's work after `total`, and adds it to that.
Plan plan_of(const AttentionProblem& p, const Sequence& s, Amounts& total) {
  static constexpr int64_t kOnlyPage = 0;
  Plan plan{};
  plan.first = total;
  plan.query = s.query;
  // A chunk longer than a ring's spare slots would overwrite keys that its first queries need.
  const Index needed = least(s.columns, s.appended + s.reach - 1);
  plan.widened = s.queries > 0 && (p.peeks || needed > s.cache.slots);
  plan.visible = s.cache;
  if (plan.widened) {
    // Its blocks of keys end where a page's would, so peeking gives the same bits as storing.
    const Index slots = round_up(needed, kKeyBlock);
    plan.visible = {nullptr, nullptr, &kOnlyPage, p.heads, slots, s.cache.row_size, slots};
    total.staged_values += 2 * p.heads * slots * s.cache.row_size;
  }
  total.appends += least(s.appended, plan.visible.slots);
  if (s.queries == 0) return plan;

  plan.step = s.queries <= kMostStepTokens;
  plan.tile_tokens = plan.step ? s.queries : least(s.queries, most(1, kTileQueryRows / p.group));
  plan.tiles = divide_up(s.queries, plan.tile_tokens);
  plan.span_keys = plan.step ? kSpanKeys : s.columns;
  plan.first_span = most(0, s.columns - s.queries - s.reach + 1) / plan.span_keys;
  plan.spans = divide_up(s.columns, plan.span_keys) - plan.first_span;
  plan.attended_floats = Attended::floats(plan.tile_tokens * p.group, p.head_width);
  total.tasks += p.heads * plan.tiles * plan.spans;
  if (plan.step) total.part_floats += p.heads * plan.spans * plan.attended_floats;
  return plan;
}

// The sequence whose share holds this one of all the appends or tasks.
Index owner_of(Index item, Index Amounts::* kind, const Plan* plans, Index count) {
  Index low = 0;
  for (Index high = count; high - low > 1;) {
    const Index middle = (low + high) / 2;
    (plans[middle].first.*kind <= item ? low : high) = middle;
  }
  return low;
}

// Places a wider cache at `memory`, with the earlier columns that the new tokens can still see.
template <class T>
void widen(const Sequence& s, Cache& wide, T* memory) {
  wide.keys = memory;
  wide.values = memory + wide.heads * wide.slots * wide.row_size;
  const Index past = s.columns - s.appended;
  for (Index head = 0; head < wide.heads; ++head) {
    for (Index column = most(0, past - s.reach + 1); column < past; ++column) {
      const Index from = offset_of(s.cache, head, column), to = offset_of(wide, head, column);
      for (void* Cache::* half : {&Cache::keys, &Cache::values}) {
        std::memcpy(static_cast<T*>(wide.*half) + to, static_cast<T*>(s.cache.*half) + from,
                    wide.row_size * sizeof(T));
      }
    }
  }
}

// Stores one new token's keys and values. The last token's age is 1.
template <class T>
void append(const Sequence& s, const Cache& cache, Index width, Index age) {
  Index from = (s.appended - age) * cache.heads * width, to = offset_of(cache, 0, s.columns - age);
  for (Index head = 0; head < cache.heads; ++head) {
    write_row(s.new_keys + from, static_cast<T*>(cache.keys) + to, width, true);
    write_row(s.new_values + from, static_cast<T*>(cache.values) + to, width, false);
    from += width, to += cache.page_slots * cache.row_size;
  }
}

// Mixes the queries as the keys are. They wait in the output, as a task reads before it writes.
void mix_queries(const AttentionProblem& p, const Sequence& s, Plan& plan, const Workers& workers) {
  for_each_row(workers, s.queries * p.heads * p.group, p.head_width, [&](Index head) {
    mix_head(s.query + head * p.head_width, s.output + head * p.head_width, p.head_width);
  });
  plan.query = s.output;
}

Span span_of(const AttentionProblem& p, const Sequence& s, const Plan& plan, Index head, Index tile,
             Index span) {
  const Index token = tile * plan.tile_tokens, tokens = least(plan.tile_tokens, s.queries - token);
  const Index column = s.columns - s.queries + token;
  const Index begin = (plan.first_span + span) * plan.span_keys;
  return {.query = plan.query + (token * p.heads + head) * p.group * p.head_width,
          .first_query = column,
          .tokens = tokens,
          .group = p.group,
          .cache = plan.visible,
          .mask = s.mask,
          .head = head,
          .head_width = p.head_width,
          .reach = s.reach,
          .begin = most(begin, column - s.reach + 1),
          .end = least(begin + plan.span_keys, column + tokens),
          .cap = p.cap};
}

// One span of keys for one tile. A step's result is left in `parts`, to be joined with the others.
template <class T>
void run_task(const AttentionProblem& p, const Sequence& s, const Plan& plan, Index task,
              float* parts) {
  // Later tiles see more keys, so they go first.
  const Index tile = plan.tiles - 1 - task / plan.spans % plan.tiles;
  const Span span = span_of(p, s, plan, task / plan.spans / plan.tiles, tile, task % plan.spans);
  if (!plan.step) return attend_prompt<T>(span, s.output + (span.query - plan.query));
  attend_step<T>(span, Attended(parts + task * plan.attended_floats, span.rows(), p.head_width));
}

template <class T>
void attention_in(const AttentionProblem& p, const Workers& workers) {
  Amounts total{};
  Plan* plans = scratch<Plan>(Scratch::kPlans, p.count);
  for (Index i = 0; i < p.count; ++i) plans[i] = plan_of(p, p.sequences[i], total);
  float* parts = scratch<float>(Scratch::kShared, total.part_floats);
  T* staged = scratch<T>(Scratch::kStaging, total.staged_values);
  for (Index i = 0; i < p.count; ++i) {
    Plan& plan = plans[i];
    if (plan.widened) widen(p.sequences[i], plan.visible, staged + plan.first.staged_values);
    if (kHoldsCodes<T>) mix_queries(p, p.sequences[i], plan, workers);
  }

  for_each_row(workers, total.appends, 2 * p.heads * p.head_width, [&](Index item) {
    const Index i = owner_of(item, &Amounts::appends, plans, p.count);
    const Sequence& s = p.sequences[i];
    const Index age = item - plans[i].first.appends + 1;
    if (plans[i].widened) append<T>(s, plans[i].visible, p.head_width, age);
    if (age <= s.cache.slots && !p.peeks) append<T>(s, s.cache, p.head_width, age);
  });

  workers.for_each(total.tasks, [&](Index task) {
    const Index i = owner_of(task, &Amounts::tasks, plans, p.count);
    const Amounts& first = plans[i].first;
    run_task<T>(p, p.sequences[i], plans[i], task - first.tasks, parts + first.part_floats);
  });

  if (total.part_floats == 0) return;
  const Index heads = p.count * p.heads;
  for_each_row(workers, heads, total.part_floats / heads, [&](Index item) {
    const Plan& plan = plans[item / p.heads];
    if (!plan.step) return;
    const Sequence& sequence = p.sequences[item / p.heads];
    const Index head = item % p.heads;
    const Span s = span_of(p, sequence, plan, head, 0, 0);
    float* memory = parts + plan.first.part_floats + head * plan.spans * plan.attended_floats;
    float* output = sequence.output + (s.query - plan.query);
    for (Index row = 0; row < s.rows(); ++row) {
      finish_row(memory, plan.spans, s.rows(), p.head_width, row, output + s.place(row));
    }
  });
}

void attention(const AttentionProblem& p, const Workers& workers) {
  if (p.type == Type::kInt8) return attention_in<int8_t>(p, workers);
  if (p.type == Type::kFloat16) return attention_in<Float16>(p, workers);
  attention_in<float>(p, workers);
}

}  // namespace
}  // namespace lowering
