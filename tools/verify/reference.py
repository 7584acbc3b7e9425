"""A decoder in plain NumPy, with no cache. It reads the parts' settings, and builds no node."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowering.model.decoder import Decoder, Visit
from lowering.model.part import Part
from lowering.model.parts.attention import Attention, BorrowingAttention
from lowering.model.parts.block import Block
from lowering.model.parts.block_embeddings import BlockEmbeddingGate, BlockEmbeddings
from lowering.model.parts.ends import Embedding, Head
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.parts.gated_loop_attention import GatedLoopAttention, StreamGatedLoopAttention
from lowering.model.parts.norm import FixedNorm, Gain, Norm
from lowering.model.parts.normalized import (
    NormalizedFeedForward,
    OutputGatedAttention,
    Reinjection,
    SteppingBlock,
)
from lowering.model.parts.positions import PositionGrowth, Rope
from lowering.model.parts.previous_token import PreviousToken
from lowering.model.parts.projection import Projection
from lowering.tools.verify.operations import Operations, runs, sigmoid
from lowering.tools.verify.rotary import speeds_and_amplitude
from lowering.tools.verify.rounding import Floats

_KNOWN = {
    *(Embedding, Head, Norm, FixedNorm, Gain, Projection, Rope, PositionGrowth),
    *(Block, SteppingBlock, GatedFeedForward, NormalizedFeedForward),
    *(Attention, BorrowingAttention, OutputGatedAttention),
    *(GatedLoopAttention, StreamGatedLoopAttention, Reinjection, PreviousToken),
    *(BlockEmbeddings, BlockEmbeddingGate),
}


def unknown_parts(decoder: Decoder) -> list[str]:
    """Name the kinds of part in a model that the reference cannot compute."""
    return sorted({type(part).__name__ for part in decoder.parts() if type(part) not in _KNOWN})


@dataclass(frozen=True)
class Reference:
    decoder: Decoder
    math: Operations

    @cached_property
    def visits(self) -> list[Visit]:
        return list(self.decoder.visits())

    def embed(self, ids: list[int]) -> Floats:
        embedding = self.decoder.embedding
        return self.math.times(self.math.look_up(ids, embedding.name), embedding.multiplier)

    def logits(self, x: Floats) -> Floats:
        head = self.decoder.head
        logits = self.apply(x, "", head.norm, head.projection, head.gain)
        return self.math.cap(self.math.times(logits, head.multiplier), head.cap)

    def apply(self, x: Floats, prefix: str, *parts: Part | None) -> Floats:
        """Put each token through the parts that need nothing but their input and their weights."""
        math = self.math
        for part in parts:
            match part:
                case Norm(name, width, epsilon):
                    x = math.normalize(x, width, epsilon, math.small(f"{prefix}{name}.scale"))
                case FixedNorm(width, epsilon, scale):
                    x = math.normalize(x, width, epsilon, math.number(scale))
                case Gain(name):
                    x = math.round(x * math.small(f"{prefix}{name}.scale"))
                case Projection(name):
                    x = math.project(x, prefix + name)
                case GatedFeedForward():
                    pieces = (self._feed_forward(x[run], prefix, part) for run in runs(len(x)))
                    x = np.concatenate(list(pieces))
                case _:
                    assert part is None, part
        return x

    def _feed_forward(self, x: Floats, prefix: str, part: GatedFeedForward) -> Floats:
        gate, up = (self.math.project(x, f"{prefix}feed_forward.{n}") for n in ("gate", "up"))
        if isinstance(part, NormalizedFeedForward):
            gate, up = map(self.apply, (gate, up), (prefix, prefix), part.gains())
            opened = self.apply(self.math.open(gate, up, part.gelu), prefix, part.hidden_norm)
        else:
            opened = self.math.open(gate, up, part.gelu)
        return self.math.project(opened, f"{prefix}feed_forward.down")


class Stage:
    """One visit to a block, with what the schedule puts before it.

    `streams(n)` is the residual stream after n visits. Only those up to `number` are asked for.
    """

    def __init__(
        self, reference: Reference, number: int, ids: list[int], streams: Callable[[int], Floats]
    ) -> None:
        self._reference, self._number, self._ids, self._streams = reference, number, ids, streams
        self._math, self._visit = reference.math, reference.visits[number]
        self._block = reference.decoder.blocks[self._visit.block]
        self._attention, self._prefix = self._block.attention, f"blocks.{self._visit.block}."
        self._is_gated = self._visit.loop and isinstance(self._attention, GatedLoopAttention)
        gated_window = getattr(self._attention, "loop_window", None)
        self.window: int | None = gated_window if self._is_gated else self._attention.window

    @cached_property
    def input(self) -> Floats:
        math, apply, x = self._math, self._reference.apply, self._stream(self._number)
        match before := self._visit.before:
            case Reinjection(norm):
                first = [visit.before for visit in self._reference.visits].index(before)
                return math.round(apply(x, "", norm) + apply(self._stream(first), "", norm))
            case PreviousToken():
                previous = np.pad(
                    math.rounding.cached(apply(x[:-1], "", before.norm)), [(1, 0), (0, 0)]
                )
                own = math.times(self._stream(0), before.embedding_multiplier)
                return math.round(own + math.times(previous, before.previous_multiplier))
        return apply(x, "", before)

    def output(self, window: int | None, start: int = 0) -> Floats:
        """Compute the block for the tokens from `start` on, as if it had this window."""
        block, math, x = self._block, self._math, self.input[start:]
        for number, (norm, part, result_norm) in enumerate(block.branches()):
            normed = self._apply(x, norm)
            if part is self._attention:
                result = math.project(self._mix(window, start), f"{self._prefix}attention.output")
            elif isinstance(part, BlockEmbeddingGate):
                result = self._own_embedding(part, normed, start)
            else:
                result = self._apply(normed, part)
            result = self._apply(result, result_norm)
            if isinstance(block, SteppingBlock):
                x = math.round(
                    normed + self._apply(math.round(result - normed), block.steps[number])
                )
            else:
                x = math.round(x + math.times(result, block.residual_multiplier))
        return self._apply(x, block.output_gain)

    def _mix(self, window: int | None, start: int) -> Floats:
        attention, math, query = self._attention, self._math, self._query[start:]
        mixed = math.attend(query, *self._heads, window, attention.cap)
        if self._is_gated:
            gate = sigmoid(self._gate_logits(query, start))[..., None]
            mixed = (
                gate * math.attend(query, *self._first_heads, None, attention.cap)
                + (1 - gate) * mixed
            )
        mixed = math.round(mixed).reshape(len(query), -1)
        if isinstance(attention, OutputGatedAttention):
            gate = math.round(sigmoid(self._apply(self._normed[start:], *attention.gate())))
            return self._apply(math.round(mixed * gate), attention.gated_norm)
        return mixed

    def _gate_logits(self, query: Floats, start: int) -> Floats:
        name = f"{self._prefix}loop_gate"
        if isinstance(self._attention, StreamGatedLoopAttention):
            return self._math.project(
                self._apply(self.input[start:], self._attention.gate_norm), name
            )
        dots: Floats = (query * self._math.small(f"{name}.weight")).sum(axis=2)
        return dots + self._math.small(f"{name}.bias")

    @cached_property
    def _normed(self) -> Floats:
        return self._apply(self.input, self._block.attention_norm)

    @cached_property
    def _query(self) -> Floats:
        """[tokens, heads, head width], as keys and values are."""
        attention, math = self._attention, self._math
        query = self._apply(self._projected("query"), attention.query_norm)
        if attention.scale is not None:
            query = math.times(query, attention.scale * attention.head_width**0.5)
        query = self._rotated(query)
        if isinstance(growth := attention.query_factor, PositionGrowth):
            factors = 1 + growth.rate * np.log(1 + np.arange(len(query)) // growth.period)
            return self._by_head(
                math.round(query * math.round(factors.astype(np.float32)[:, None]))
            )
        return self._by_head(self._apply(query, attention.query_factor))

    @cached_property
    def _heads(self) -> tuple[Floats, Floats]:
        attention, cached = self._attention, self._math.rounding.cached
        if isinstance(attention, BorrowingAttention):
            return self._first_visit(attention.lender)._heads
        key = self._projected("key")
        value = key if attention.keys_as_values else self._projected("value")
        key = self._rotated(self._apply(key, attention.key_norm))
        value = self._apply(value, attention.value_norm)
        return cached(self._by_head(key)), cached(self._by_head(value))

    @cached_property
    def _first_heads(self) -> tuple[Floats, Floats]:
        return self._first_visit(self._visit.block)._heads

    def _own_embedding(self, gate: BlockEmbeddingGate, x: Floats, start: int) -> Floats:
        math, whole = self._math, gate.embeddings
        own = range(gate.block * whole.width, (gate.block + 1) * whole.width)
        table, projection, norm = whole.pieces()
        projected = math.project(self._stream(0)[start:], projection.name, own)
        projected = self._reference.apply(math.times(projected, whole.model_width**-0.5), "", norm)
        looked_up = math.times(
            math.look_up(self._ids[start:], table.name)[:, own], whole.width**0.5
        )
        embedded = math.times(math.round(projected + looked_up), 0.5**0.5)
        to_gate, to_stream = gate.projections()
        return self._apply(math.open(self._apply(x, to_gate), embedded, gelu=True), to_stream)

    def _rotated(self, x: Floats) -> Floats:
        if (rope := self._attention.rope) is None:
            return x
        return self._math.rotate(self._by_head(x), *speeds_and_amplitude(rope, len(x))).reshape(
            x.shape
        )

    def _projected(self, name: str) -> Floats:
        return self._math.project(self._normed, f"{self._prefix}attention.{name}")

    def _by_head(self, x: Floats) -> Floats:
        return x.reshape(len(x), -1, self._attention.head_width)

    def _apply(self, x: Floats, *parts: Part | None) -> Floats:
        return self._reference.apply(x, self._prefix, *parts)

    def _stream(self, number: int) -> Floats:
        return self._math.round(self._streams(number))

    def _first_visit(self, block: int) -> "Stage":
        number = [visit.block for visit in self._reference.visits].index(block)
        return Stage(self._reference, number, self._ids, self._streams)
