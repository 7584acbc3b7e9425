"""Causal grouped-query attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx_ir import Value

from lowering.model.part import KVCache, Label, Part, PartWriter, present
from lowering.model.parts.norm import AnyNorm
from lowering.model.parts.positions import Rope
from lowering.model.parts.projection import Projection
from lowering.ops.model.attention import ATTENTION, SPLIT_HEADS
from lowering.weights.roles import Parameter, Role

_HEAD_FIELDS = ("query_head_count", "key_value_head_count", "head_width")


@dataclass(frozen=True, kw_only=True)
class Attention(Part):
    width: int
    query_head_count: int
    key_value_head_count: int
    head_width: int
    rope: Rope | None
    window: int | None = None
    """How many tokens a query sees, itself included. None is the whole context."""
    scale: float | None = None
    """What multiplies the scores. None is one over the root of `head_width`."""
    cap: float | None = None
    """A soft cap on the scores."""
    query_key_value_bias: bool = False
    output_bias: bool = False
    query_norm: AnyNorm | None = None
    key_norm: AnyNorm | None = None
    value_norm: AnyNorm | None = None
    """Each comes straight after its projection."""
    query_factor: Part | None = None
    """What the queries go through once they are rotated."""
    keys_as_values: bool = False
    """Whether the key projection makes the values too."""
    lends: bool = False
    """Whether later blocks attend to its cache, which then holds every token."""

    @property
    def query_width(self) -> int:
        return self.query_head_count * self.head_width

    @property
    def key_width(self) -> int:
        return self.key_value_head_count * self.head_width

    def projections(self) -> tuple[Projection, Projection, Projection, Projection]:
        width, biased, queries = self.width, self.query_key_value_bias, self.query_width
        return (
            Projection("attention.query", Role.QUERY, width, queries, biased),
            Projection("attention.key", Role.KEY, width, self.key_width, biased),
            Projection("attention.value", Role.VALUE, width, self.key_width, biased),
            Projection("attention.output", Role.ATTENTION_OUTPUT, queries, width, self.output_bias),
        )

    def members(self) -> Iterator[Part | Parameter]:
        query, key, value, output = self.projections()
        yield from present(query, key, None if self.keys_as_values else value, output)
        yield from present(self.query_norm, self.key_norm, self.value_norm)
        yield from present(self.rope, self.query_factor)

    def build(self, g: PartWriter, x: Value) -> Value:
        attended = self.attend(g, x, self.queries(g, x), *self.keys_and_values(g, x))
        g.label = Label("Output projection", f"to {self.width}, plus residual", ("model_width",))
        return self.projections()[3].build(g, attended)

    def queries(self, g: PartWriter, x: Value) -> Value:
        query = g.through(x, self.projections()[0], self.query_norm)
        if self.scale is not None:
            query = g.times(query, self.scale / self.head_width**-0.5)  # the op divides by the root
        return g.through(query, self.rope, self.query_factor)

    def keys_and_values(self, g: PartWriter, x: Value) -> tuple[Value, ...]:
        _, to_key, to_value, _ = self.projections()
        key = to_key.build(g, x)
        value = key if self.keys_as_values else to_value.build(g, x)
        both = g.through(key, self.key_norm, self.rope), g.through(value, self.value_norm)
        heads = tuple(g(SPLIT_HEADS, one, head_count=self.key_value_head_count) for one in both)
        g.first_heads.setdefault(g.block, heads)
        return heads

    def attend(self, g: PartWriter, x: Value, query: Value, *heads: Value) -> Value:
        """Mix the values. `x` is the part's input, and `heads` are the keys and the values."""
        g.label = attention_label("Attention", self.window)
        return self.within(self.window, g, query, *heads)

    def within(self, window: int | None, g: PartWriter, query: Value, *heads: Value) -> Value:
        capped = {"cap": float(self.cap)} if self.cap else {}
        return g(ATTENTION, query, *heads, g.mask, window=window or 0, **capped)

    def window_in(self, loop: int) -> int | None:
        return self.window

    def caches(self, loop: int) -> Iterator[KVCache]:
        ring = None if self.lends else self.window_in(loop)
        yield KVCache(self.key_value_head_count, self.head_width, ring)

    @property
    def label(self) -> Label:
        heads = f"{self.query_head_count} and {self.key_value_head_count} heads"
        detail = f"{heads} of {self.head_width}{', rotary' * bool(self.rope)}"
        fields = "model_width", "rope_theta", "rope_scaling", "rms_norm_epsilon", *_HEAD_FIELDS
        return Label("Query, key, value", detail, fields)

    def facts(self) -> Iterator[tuple[str, str]]:
        heads = f"{self.query_head_count} query and {self.key_value_head_count} key/value"
        yield "heads", f"{heads}, of width {self.head_width}"
        if self.scale is not None:
            yield "multipliers", f"scores {self.scale:g}"
        if self.cap:
            yield "soft caps", f"scores {self.cap:g}"


@dataclass(frozen=True, kw_only=True)
class BorrowingAttention(Attention):
    """It has queries of its own, and attends to an earlier block's keys and values."""

    lender: int

    def members(self) -> Iterator[Part]:
        query, _, _, output = self.projections()
        yield from present(query, output, self.query_norm, self.rope, self.query_factor)

    def keys_and_values(self, g: PartWriter, x: Value) -> tuple[Value, ...]:
        return g.first_heads[self.lender]

    def caches(self, loop: int) -> Iterator[KVCache]:
        yield from ()

    @property
    def label(self) -> Label:
        detail = f"{self.query_head_count} heads of {self.head_width}"
        return super().label._replace(title="Query", detail=detail)

    def facts(self) -> Iterator[tuple[str, str]]:
        yield "shared caches", f"block {self.lender}'s"


def attention_label(title: str, window: int | None, *fields: str) -> Label:
    fields += ("sliding_window", "windowed_blocks", "maximum_context", *_HEAD_FIELDS)
    return Label(title, f"window of {window}" if window else "whole context", fields, "attention")
