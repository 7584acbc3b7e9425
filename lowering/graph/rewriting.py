"""What the fusions share. Each is a pattern, a check that says why it declined, and a rewrite."""

import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass
from onnxscript.rewriter import MatchResult, RewriteRule, RewriteRuleSet


def declined(reason: str) -> MatchResult:
    return MatchResult().fail(reason)


def rewrite(model: ir.Model, rule: RewriteRule) -> None:
    """Apply the rule wherever it matches, with sums and products in either order."""
    if RewriteRuleSet([rule], commute=True).apply_to_model(model):
        RemoveUnusedNodesPass()(model)
