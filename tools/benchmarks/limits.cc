// The hardware's limits, as JSON: how fast N threads read memory, and multiply in each type.
// It is compiled for the processor at hand, on the kernels' own primitives.
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#if defined(__AVX512BW__)
#define LOWERING_AVX512
#elif defined(__AVX2__)
#define LOWERING_AVX2
#endif
#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
#define LOWERING_VNNI
#endif
#if defined(__ARM_FEATURE_DOTPROD)
#define LOWERING_NEON_DOT
#endif
#include "cpu/byte_dots.h"

using namespace lowering;

namespace {

int threads;

// The best of several tries of `amount` in each thread, per second.
template <class Work>
double rate(double amount, Work work) {
  double best = 0;
  for (int attempt = 0; attempt < 5; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> running;
    for (int thread = 0; thread < threads; ++thread) running.emplace_back(work, thread);
    for (std::thread& thread : running) thread.join();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    best = std::max(best, threads * amount / seconds.count());
  }
  return best;
}

template <class Vector>
LOWERING_INLINE void hide(Vector& value) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(value));
#else
  asm volatile("" : "+w"(value));
#endif
}

// A product and its sum count as two operations.
template <class Vector, class Step>
double operations(int products_per_lane, Step step) {
  constexpr Index kTurns = 20'000'000, kSums = 12;
  return rate(2.0 * kTurns * kSums * kLanes * products_per_lane, [=](int) {
    Vector sums[kSums] = {}, a{}, b{};
    for (Index turn = 0; turn < kTurns; ++turn) {
      LOWERING_UNROLL for (Vector& sum : sums) {
        hide(a), hide(b);
        sum = step(sum, a, b);
        hide(sum);
      }
    }
  });
}

template <int kBits>
double byte_operations() {
  return operations<Ints>(8, [](Ints sums, Ints a, Ints b) {
    Ints other = a;
    hide(other);
    return ByteDots<kBits>::add(sums, a, b, other, b);
  });
}

template <int kStreams>
double reading(const char* memory, Index share) {
  return rate(share, [=](int thread) {
    Ints all{};
    for (Index at = 0; at < share / kStreams; at += 64) {
      LOWERING_UNROLL for (int stream = 0; stream < kStreams; ++stream) {
        const char* line = memory + thread * share + stream * (share / kStreams) + at;
        __builtin_prefetch(line + 512);
        all ^= read<Ints>(line);
      }
    }
    hide(all);
  });
}

}  // namespace

int main(int, char** words) {
  threads = std::atoi(words[1]);
  const Index size = Index{1} << 30, share = size / threads / 61440 * 61440;
  char* memory = static_cast<char*>(std::aligned_alloc(1 << 21, size));
#if defined(MADV_HUGEPAGE)
  madvise(memory, size, MADV_HUGEPAGE);
#endif
  std::memset(memory, 1, size);
  const double bytes = std::max(reading<2>(memory, share), reading<4>(memory, share));

  const double floats =
      operations<Floats>(1, [](Floats s, Floats a, Floats b) { return s + a * b; });
#if defined(LOWERING_HAS_PAIR_PRODUCTS)
  const double pairs = operations<Ints>(2, [](Ints s, Ints a, Ints b) { return add_product(s, a, b); });
#else
  const double pairs = floats;
#endif
  // Without VNNI, bytes multiply no faster than 16-bit integers, unless one side has only the
  // 6 bits of int4's levels.
  const double eights = byte_operations<8>(), fours = byte_operations<6>();
  std::printf(R"({"read": %g, "float32": %g, "keep": %g, "int8": %g, "int4": %g})", bytes, floats,
              pairs, std::max(pairs, eights), fours);
}
