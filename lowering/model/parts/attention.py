"""Causal grouped-query attention with rotary positions."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import KVCache, Label, Part, PartWriter, Rope
from lowering.model.parts.norm import Norm
from lowering.model.parts.projection import Projection
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.ops.model.rowwise import ROTARY
from lowering.weights.roles import Parameter, Role

_HEAD_FIELDS = ("query_head_count", "key_value_head_count", "head_width")


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    width: int
    query_head_count: int
    key_value_head_count: int
    head_width: int
    rope: Rope
    window: int | None = None
    """How many tokens a query sees, itself included. None is the whole context."""
    scale: float | None = None
    """What multiplies the scores. None is one over the root of `head_width`."""
    query_key_value_bias: bool = False
    output_bias: bool = False
    head_norm_epsilon: float | None = None
    """If it is given, each query head and each key head is normalized before it is rotated."""

    def projections(self) -> tuple[Projection, Projection, Projection, Projection]:
        width, biased = self.width, self.query_key_value_bias
        queries = self.query_head_count * self.head_width
        keys = self.key_value_head_count * self.head_width
        return (
            Projection("attention.query", Role.QUERY, width, queries, biased),
            Projection("attention.key", Role.KEY, width, keys, biased),
            Projection("attention.value", Role.VALUE, width, keys, biased),
            Projection("attention.output", Role.ATTENTION_OUTPUT, queries, width, self.output_bias),
        )

    def head_norms(self) -> tuple[Norm, ...]:
        """Give the norms of the queries and of the keys, or none."""
        if (epsilon := self.head_norm_epsilon) is None:
            return ()
        return (
            Norm("attention.query_norm", self.head_width, epsilon),
            Norm("attention.key_norm", self.head_width, epsilon, Role.KEY_SCALE),
        )

    def members(self) -> Iterator[Part | Parameter]:
        yield from self.projections()
        yield from self.head_norms()

    def build(self, g: PartWriter, x: Value) -> Value:
        *inputs, output = self.projections()
        query, key, value = (projection.build(g, x) for projection in inputs)
        if norms := self.head_norms():
            query, key = norms[0].build(g, query), norms[1].build(g, key)
        if self.scale is not None:
            query = g.times(query, self.scale * self.head_width**0.5)  # the op divides by the root
        query = g(ROTARY, query, *g.angles(self.rope), head_count=self.query_head_count)
        key = g(ROTARY, key, *g.angles(self.rope), head_count=self.key_value_head_count)
        keys = g(SPLIT_HEADS, key, head_count=self.key_value_head_count)
        values = g(SPLIT_HEADS, value, head_count=self.key_value_head_count)
        attended = self.attend(g, query, keys, values)
        g.label = Label("Output projection", f"to {self.width}, plus residual", ("model_width",))
        return output.build(g, attended)

    def attend(self, g: PartWriter, query: Value, keys: Value, values: Value) -> Value:
        g.label = attention_label("Attention", self.window)
        return g(ATTENTION, query, keys, values, g.mask, window=self.window or 0)

    def caches(self, loop: int) -> Iterator[KVCache]:
        yield KVCache(self.key_value_head_count, self.head_width, self.window)

    @property
    def label(self) -> Label:
        heads = f"{self.query_head_count} and {self.key_value_head_count} heads"
        fields = "model_width", "rope_theta", "rope_scaling", "rms_norm_epsilon", *_HEAD_FIELDS
        return Label("Query, key, value", f"{heads} of {self.head_width}, rotary", fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        heads = f"{self.query_head_count} query and {self.key_value_head_count} key/value"
        yield "heads", f"{heads}, of width {self.head_width}"
        if self.scale is not None:
            yield "multipliers", f"scores {self.scale:g}"


def attention_label(title: str, window: int | None, *fields: str) -> Label:
    fields += ("sliding_window", "windowed_blocks", "maximum_context", *_HEAD_FIELDS)
    return Label(title, f"window of {window}" if window else "whole context", fields, "attention")
