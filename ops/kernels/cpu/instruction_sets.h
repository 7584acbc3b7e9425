// kernels.cc is compiled once for each instruction set, and one of them is chosen at run time.
#pragma once

#include <vector>

#include "problems.h"

namespace lowering {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;
};

// Those that this processor runs, fastest first.
const std::vector<InstructionSet>& instruction_sets();

// The named set's kernels, or without a name the fastest. Null if the processor runs none.
const Kernels* choose_kernels(const char* name);

}  // namespace lowering
