// Compiled once for each instruction set. Everything but the table is in an unnamed namespace, so
// the linker cannot hand one instruction set's code to another.
#include "attention.h"
#include "linear.h"
#include "quantized_linear.h"
#include "rotated_linear.h"
#include "rowwise.h"

namespace lowering {

extern const Kernels LOWERING_KERNELS = {
    .linear = linear,
    .embedding = embedding,
    .quantized_linear = quantized_linear,
    .quantized_embedding = quantized_embedding,
    .rotated_linear = rotated_linear,
    .rotated_embedding = rotated_embedding,
    .rms_norm = rms_norm,
    .rotary = rotary,
    .gated_unit = gated_units,
    .loop_gate = loop_gate,
    .gated_residual = gated_residual,
    .attention = attention,
};

}  // namespace lowering
