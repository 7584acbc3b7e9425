"""Work out each token's rotary angles in whole vectors, so they do not depend on other tokens.

onnxruntime takes sines and cosines four at a time along the whole tensor, and what is left over
one at a time, by another formula. Where a token's angles do not fill whole vectors, its last bits
would depend on how many guesses are checked with it.
"""

import onnx_ir as ir

from lowering.graph.editing import nodes_of, replace
from lowering.ops.model.positions import PADDED_ROTARY_TABLE, ROTARY_TABLE
from lowering.ops.standard import attributes_of, type_of

_LANES = 8  # twice what the released builds use, for one that is compiled for AVX


def pad_rotary_table(model: ir.Model) -> None:
    for table in nodes_of(model.graph, ROTARY_TABLE):
        if spare := -type_of(table.inputs[1]).width % _LANES:
            replace(table, PADDED_ROTARY_TABLE, *table.inputs, **attributes_of(table), spare=spare)
