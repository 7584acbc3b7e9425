"""What a target is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from lowering.choices import Provider
from lowering.ops.record import Op
from lowering.passes.weights.encode_weights import Encoding

Pass = Callable[[ir.Model], None]
"""Rewrites a model in place. Its module has its name, and opens by saying what it does."""

SPARE_SLOTS = 16
"""A ring holds this many more than its window, so as many tokens can be taken back."""


@dataclass(frozen=True, kw_only=True)
class Target:
    provider: Provider
    """The execution provider that it is made for."""
    passes: Callable[[Encoding], Sequence[Pass]]
    legal_ops: frozenset[Op]
    """Those of our ops that its passes may leave in the graph. The verifier refuses any other."""
    kept_ops: frozenset[Op]
    """Those that stay in the file, each with its body. The rest are replaced by their bodies."""
    foreign_domains: frozenset[str]
    """The domains, beside ONNX's own and ours, that its runtimes have."""
    chunked_batches: bool
    """Whether a batch of several rows can go on by more than one token in a run."""
    exact_steps: bool
    """Whether a token gets the same logits, to the bit, alone or among a few."""
