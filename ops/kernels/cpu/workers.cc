#include "workers.h"

#include <atomic>
#include <memory>
#include <new>

namespace lowering {

void Workers::run(Index count, const void* state, void (*task)(const void*, Index)) const {
  if (count == 0) return;
  if (count == 1) return task(state, 0);
  struct Job {
    const void* state;
    void (*task)(const void*, Index);
    std::atomic<bool> out_of_memory;
  } job{state, task, false};
  // An exception that left a pool thread would end the process.
  auto step = +[](void* opaque, size_t i) {
    Job& job = *static_cast<Job*>(opaque);
    try {
      job.task(job.state, static_cast<Index>(i));
    } catch (const std::bad_alloc&) {
      job.out_of_memory = true;
    }
  };
  check(call_.api, call_.api.KernelContext_ParallelFor(call_.context, step, count, 0, &job));
  if (job.out_of_memory) throw std::bad_alloc();
}

void* scratch_bytes(Scratch kind, Index bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  struct Buffer {
    std::unique_ptr<Line[]> lines;
    Index count = 0;
  };
  thread_local Buffer buffers[static_cast<int>(Scratch::kKindCount)];
  Buffer& buffer = buffers[static_cast<int>(kind)];
  if (const Index count = bytes / 64 + 1; count > buffer.count) {
    buffer.lines.reset(new Line[count]);
    buffer.count = count;
  }
  return buffer.lines.get();
}

}  // namespace lowering
