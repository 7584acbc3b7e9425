// The threads of a block, as coroutines that take turns.
#include "device.h"

#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <vector>

#include "launchers.h"

using lowering::cuda::blockIdx, lowering::cuda::threadIdx;

namespace emulation {
namespace {

constexpr unsigned kWarp = 32, kMostThreads = 128, kStackBytes = 1 << 18;

enum class State { kReady, kWaitsForWarp, kWaitsForBlock, kDone };

struct Copy {
  void* to;
  Bytes bytes;
};

struct Thread {
  void* resume[5];
  State state;
  void (*combine)(Words*);
  std::deque<std::vector<Copy>> copy_groups;  // the last is open
};

Thread threads[kMostThreads];
Words exchanged[kMostThreads];
void* scheduler[5];
std::function<void()> current_kernel;
std::vector<char> shared;

void require(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "block %u, thread %u: %s\n", blockIdx.x, threadIdx.x, rule);
  std::abort();
}

// These builtins save no signal mask, so a switch needs no system call.
[[gnu::noinline, gnu::noipa]] void jump(void** to) { __builtin_longjmp(to, 1); }

[[gnu::noinline, gnu::noipa]] void switch_to(void** from, void** to) {
  if (!__builtin_setjmp(from)) jump(to);
}

void pause(State state) {
  threads[threadIdx.x].state = state;
  switch_to(threads[threadIdx.x].resume, scheduler);
}

void run_thread() {
  while (true) {
    pause(State::kDone);
    current_kernel();
  }
}

[[gnu::noinline, gnu::noipa]] void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {std::malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, run_thread, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

// Until every lane has ended or waits for the block.
void run_warp(unsigned first) {
  Thread *const lanes = threads + first, *const end = lanes + kWarp;
  const auto meets = [](const Thread& lane) { return lane.state == State::kWaitsForWarp; };
  while (true) {
    for (threadIdx.x = first; threadIdx.x < first + kWarp; ++threadIdx.x) {
      Thread& thread = threads[threadIdx.x];
      if (thread.state == State::kReady) switch_to(scheduler, thread.resume);
    }
    if (std::none_of(lanes, end, meets)) return;
    for (Thread* lane = lanes; lane < end; ++lane) {
      require(meets(*lane) && lane->combine == lanes->combine, "a warp's lanes must all meet");
      lane->state = State::kReady;
    }
    lanes->combine(exchanged + first);
  }
}

void run_block(unsigned count) {
  const auto is_done = [](const Thread& thread) { return thread.state == State::kDone; };
  std::fill(shared.begin(), shared.end(), '\xff');
  for (unsigned i = 0; i < count; ++i) threads[i].copy_groups.assign(1, {});
  do {
    for (unsigned i = 0; i < count; ++i) threads[i].state = State::kReady;
    for (unsigned first = 0; first < count; first += kWarp) {
      run_warp(blockIdx.x % 2 ? count - kWarp - first : first);
    }
  } while (std::none_of(threads, threads + count, is_done));
  require(std::all_of(threads, threads + count, is_done), "a barrier needs the whole block");
}

}  // namespace

void with_warp(Words& words, void (*combine)(Words*)) {
  std::memcpy(exchanged[threadIdx.x], words, sizeof words);
  threads[threadIdx.x].combine = combine;
  pause(State::kWaitsForWarp);
  std::memcpy(words, exchanged[threadIdx.x], sizeof words);
}

void run_grid(unsigned blocks, unsigned count, int shared_bytes, std::function<void()> kernel) {
  static std::mutex one_grid_at_a_time;
  static std::once_flag started;
  const std::lock_guard lock(one_grid_at_a_time);
  std::call_once(started, [] {
    for (threadIdx.x = 0; threadIdx.x < kMostThreads; ++threadIdx.x) start_thread();
  });
  require(count % kWarp == 0 && count <= kMostThreads, "a block of whole warps");
  current_kernel = kernel;
  shared = std::vector<char>(shared_bytes);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(count);
}

void defer_copy(void* to, Bytes bytes) {
  checked_row(to);
  threads[threadIdx.x].copy_groups.back().push_back({to, bytes});
  std::memset(to, 0xff, 16);
}

void wait_for_copies(size_t pending) {
  auto& groups = threads[threadIdx.x].copy_groups;
  for (; groups.size() > pending + 1; groups.pop_front()) {
    for (const Copy& copy : groups.front()) std::memcpy(copy.to, &copy.bytes, 16);
  }
}

const void* checked_row(const void* row) {
  const auto offset = static_cast<size_t>(static_cast<const char*>(row) - shared.data());
  require(offset % 16 == 0 && offset < shared.size(), "16 aligned bytes of shared memory");
  return row;
}

}  // namespace emulation

namespace lowering::cuda {

using namespace emulation;

Place threadIdx, blockIdx;

void __syncthreads() { pause(State::kWaitsForBlock); }

void* shared_memory() { return shared.data(); }

void close_copy_group() { threads[threadIdx.x].copy_groups.emplace_back(); }

// Tests vary it, to vary how keys are split.
int multiprocessor_count() {
  const char* count = std::getenv("LOWERING_EMULATED_MULTIPROCESSORS");
  return count ? std::atoi(count) : 4;
}

}  // namespace lowering::cuda

const char* LoweringCopy(void* to, int64_t to_pitch, const void* from, int64_t from_pitch,
                         int64_t bytes, int64_t rows, void*) {
  for (int64_t row = 0; row < rows; ++row) {
    std::copy_n(static_cast<const char*>(from) + row * from_pitch, bytes,
                static_cast<char*>(to) + row * to_pitch);
  }
  return nullptr;
}
