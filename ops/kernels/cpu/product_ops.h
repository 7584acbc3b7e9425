// The ops that read weight matrices: each product and embedding, for each way to store a matrix.
#pragma once

#include "../library.h"
#include "problems.h"

namespace lowering {

std::vector<Op> product_ops(const Kernels& kernels);

}  // namespace lowering
