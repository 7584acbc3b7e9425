"""A block: branches that each read the residual stream through a norm, and add to it."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import KVCache, Part, PartWriter
from lowering.model.parts.norm import Norm


@dataclass(frozen=True, kw_only=True)
class Block(Part):
    attention_norm: Norm
    attention: Part
    feed_forward_norm: Norm
    feed_forward: Part
    residual_multiplier: float = 1
    """What multiplies each branch's result before it is added."""

    def branches(self) -> Iterator[tuple[Norm, Part]]:
        yield self.attention_norm, self.attention
        yield self.feed_forward_norm, self.feed_forward

    def members(self) -> Iterator[Part]:
        for branch in self.branches():
            yield from branch

    def build(self, g: PartWriter, x: Value) -> Value:
        for norm, part in self.branches():
            g.label = part.label
            result = part.build(g, norm.build(g, x))
            x = g("Add", x, g.times(result, self.residual_multiplier))
        return x

    def caches(self, loop: int) -> Iterator[KVCache]:
        for member in self.members():
            yield from member.caches(loop)

    def facts(self) -> Iterator[tuple[str, str]]:
        if self.residual_multiplier != 1:
            yield "multipliers", f"branches {self.residual_multiplier:g}"
