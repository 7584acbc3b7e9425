"""Find gate * heads(a) + (1 - gate) * heads(b), and replace it with GatedResidual."""

from typing import Any

import onnx_ir as ir
from onnxscript.rewriter import MatchResult, RewriteRule

from lowering.graph.rewriting import declined, rewrite
from lowering.ops.record import DOMAIN
from lowering.ops.standard import integers, type_of


def fuse_gated_residual(model: ir.Model) -> None:
    rewrite(model, RewriteRule(_pattern, _replacement, _check))


def _pattern(
    op: Any, a: Any, b: Any, gate: Any, one: Any, by_head: Any, column: Any, flat: Any
) -> Any:
    share = op.Reshape(gate, column, _outputs=["share"])
    mixed = share * op.Reshape(a, by_head) + (one - share) * op.Reshape(b, by_head)
    return op.Reshape(mixed, flat, _outputs=["blend"])


def _check(_: Any, one: ir.Value, by_head: ir.Value, **values: ir.Value) -> MatchResult:
    a, b, gate, share, blend = (type_of(values[n]) for n in ("a", "b", "gate", "share", "blend"))
    # The rewriter's own test of a constant has a tolerance, which would let 0.99999 through.
    if one.const_value is None or one.const_value.size != 1 or one.const_value.numpy().item() != 1:
        return declined("the two shares do not add up to 1")
    if not a == b == blend or len(a.shape) != 3:
        return declined("the branches and the blend are not alike")
    if gate != a.with_width(gate.width) or share.shape != (*gate.shape, 1):
        return declined("there is not one gate for each token and head")
    if integers(by_head) != [0, 0, gate.width, a.width // gate.width]:
        return declined("the branches are not split into the gate's heads")
    return MatchResult()


def _replacement(op: Any, a: ir.Value, b: ir.Value, gate: ir.Value, **_: Any) -> Any:
    return op.GatedResidual(a, b, gate, _domain=DOMAIN)
