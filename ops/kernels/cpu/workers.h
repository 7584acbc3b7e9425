// onnxruntime's thread pool, and scratch memory for the threads in it.
#pragma once

#include "problems.h"

namespace lowering {

class Workers {
 public:
  explicit Workers(const Call& call) : call_(call) {}

  // Calls task(0) to task(count - 1), in any order and on any thread, and waits for them.
  template <class Task>
  void for_each(Index count, const Task& task) const {
    run(count, &task, [](const void* state, Index i) { (*static_cast<const Task*>(state))(i); });
  }

 private:
  void run(Index count, const void* state, void (*task)(const void*, Index)) const;

  const Call& call_;
};

// Each thread keeps one buffer of each kind, so steady running allocates nothing.
enum class Scratch { kTask, kShared, kStaging, kPlans, kNormalized, kPrepared, kKindCount };

// Aligned to a cache line, and valid until this thread asks for the same kind again.
void* scratch_bytes(Scratch kind, Index bytes);

}  // namespace lowering
