"""A block: branches that each read the residual stream, and add to it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import Value

from lowering.model.part import KVCache, Part, PartWriter, present
from lowering.model.parts.attention import Attention
from lowering.model.parts.norm import AnyNorm, Gain


class Branch(NamedTuple):
    norm: AnyNorm | None
    part: Part
    result_norm: AnyNorm | None


@dataclass(frozen=True, kw_only=True)
class Block(Part):
    attention_norm: AnyNorm | None
    attention: Attention
    attention_result_norm: AnyNorm | None = None
    feed_forward_norm: AnyNorm | None
    feed_forward: Part
    feed_forward_result_norm: AnyNorm | None = None
    further_branches: tuple[Branch, ...] = ()
    residual_multiplier: float = 1
    """What multiplies each branch's result before it is added."""
    output_gain: Gain | None = None

    def branches(self) -> Iterator[Branch]:
        yield Branch(self.attention_norm, self.attention, self.attention_result_norm)
        yield Branch(self.feed_forward_norm, self.feed_forward, self.feed_forward_result_norm)
        yield from self.further_branches

    def members(self) -> Iterator[Part]:
        for branch in self.branches():
            yield from present(*branch)
        yield from present(self.output_gain)

    def build(self, g: PartWriter, x: Value) -> Value:
        for branch in self.branches():
            g.label = branch.part.label
            x = g("Add", x, g.times(g.through(x, *branch), self.residual_multiplier))
        return g.through(x, self.output_gain)

    def caches(self, loop: int) -> Iterator[KVCache]:
        for member in self.members():
            yield from member.caches(loop)

    def facts(self) -> Iterator[tuple[str, str]]:
        if self.residual_multiplier != 1:
            yield "multipliers", f"branches {self.residual_multiplier:g}"
