#include "instruction_sets.h"

#include <stdexcept>
#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace lowering {

extern const Kernels avx512_kernels, avx512_bw_kernels, avx_vnni_kernels, avx2_kernels;
extern const Kernels neon_i8mm_kernels, neon_dot_kernels, neon_kernels;

const std::vector<InstructionSet>& instruction_sets() {
  static const std::vector<InstructionSet> sets = [] {
    std::vector<InstructionSet> found;
#if defined(__x86_64__)
    // These match the compiler flags in CMakeLists.txt. Every processor with AVX2 has F16C.
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      if (__builtin_cpu_supports("avx512vnni")) found.push_back({"avx512", &avx512_kernels});
      else found.push_back({"avx512_bw", &avx512_bw_kernels});
    }
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      // Older compilers have no name for AVX-VNNI, so this reads its bit.
      unsigned features = 0, unused;
      __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
      if (features >> 4 & 1) found.push_back({"avx_vnni", &avx_vnni_kernels});
      found.push_back({"avx2", &avx2_kernels});
    }
#elif defined(__aarch64__)
#if defined(__linux__)
    const bool has_dot = getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
    const bool has_i8mm = getauxval(AT_HWCAP2) & HWCAP2_I8MM;
#elif defined(__APPLE__)
    const bool has_dot = true;
    int has_i8mm = 0;
    size_t size = sizeof has_i8mm;
    sysctlbyname("hw.optional.arm.FEAT_I8MM", &has_i8mm, &size, nullptr, 0);
#else
    const bool has_dot = false, has_i8mm = false;
#endif
    if (has_dot && has_i8mm) found.push_back({"neon_i8mm", &neon_i8mm_kernels});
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
