#include "instruction_sets.h"

#include <stdexcept>
#include <string>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lowering {

extern const Kernels avx512_kernels, avx2_kernels, neon_dot_kernels, neon_kernels;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    // These match the compiler flags in CMakeLists.txt. Every processor with AVX2 has F16C.
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni")) {
      found.push_back({"avx512", &avx512_kernels});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      found.push_back({"avx2", &avx2_kernels});
    }
#elif defined(__aarch64__)
#if defined(__linux__)
    const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#elif defined(__APPLE__)
    const bool has_dot = true;
#else
    const bool has_dot = false;
#endif
    if (has_dot) found.push_back({"neon_dot", &neon_dot_kernels});
    found.push_back({"neon", &neon_kernels});
#endif
    return found;
  }();
  return sets;
}

const Kernels* choose_kernels(const char* name) {
  const std::string wanted = name ? name : "";
  for (const InstructionSet& set : instruction_sets()) {
    if (wanted.empty() || wanted == set.name) return set.kernels;
  }
  if (wanted.empty()) return nullptr;
  throw std::invalid_argument("LOWERING_INSTRUCTION_SET (" + wanted +
                              ") is not an instruction set that this processor runs");
}

}  // namespace lowering
