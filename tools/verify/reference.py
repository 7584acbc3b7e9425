"""A decoder in plain NumPy, with no cache. It reads the parts' settings, and builds no node.

Activations are [tokens, width]. A matrix is read a few rows at a time, and never kept.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowering.model.decoder import Decoder, Visit
from lowering.model.part import Rope
from lowering.model.parts.attention import Attention
from lowering.model.parts.block import Block
from lowering.model.parts.ends import Embedding, Head
from lowering.model.parts.feed_forward import GatedFeedForward
from lowering.model.parts.gated_loop_attention import GatedLoopAttention
from lowering.model.parts.norm import Norm
from lowering.model.parts.projection import Projection
from lowering.tools.verify.products import Product
from lowering.tools.verify.rotary import speeds_and_amplitude
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.weights.lazy import Weight

_PIECE_ELEMENTS = 1 << 22
_TOKENS_AT_ONCE = 512
_EXACT = Rounding()
_KNOWN = {Embedding, Block, Attention, GatedLoopAttention, GatedFeedForward, Head, Norm, Projection}


def runs(count: int, longest: int) -> Iterator[slice]:
    return (slice(start, min(start + longest, count)) for start in range(0, count, longest))


def read_rows(weight: Weight) -> Iterator[tuple[slice, Floats]]:
    """The same runs of rows for any two weights of one shape. A vector is a column."""
    width = weight.shape[1] if len(weight.shape) > 1 else 1
    for run in runs(weight.shape[0], max(_PIECE_ELEMENTS // width, 1)):
        rows = weight.rows(run.start, run.stop)
        yield run, rows.astype(np.float32, copy=False).reshape(-1, width)


class Heads(NamedTuple):
    """Each is [tokens, heads, head width]."""

    query: Floats
    key: Floats
    value: Floats


def unknown_parts(decoder: Decoder) -> list[str]:
    """Name the kinds of part in a model that the reference cannot compute."""
    return sorted({type(part).__name__ for part in decoder.parts() if type(part) not in _KNOWN})


@dataclass(frozen=True)
class Reference:
    decoder: Decoder
    weights: Mapping[str, Weight]
    rounding: Rounding = _EXACT
    products: Mapping[str, Product] = field(default_factory=dict)
    """For a quantized export: by the name of each matrix, how it is multiplied."""
    watch: Callable[[str, Floats], None] = lambda matrix, x: None
    """Is shown each product's input."""

    def embed(self, ids: list[int]) -> Floats:
        table = self.weights["token_embedding.weight"]
        rows = {token: table.rows(token, token + 1)[0] for token in sorted(set(ids))}
        x = self._round(np.array([rows[token] for token in ids], np.float32))
        return self._times(x, self.decoder.embedding.multiplier)

    def enter(self, x: Floats, visit: Visit) -> Floats:
        """Apply what the schedule puts between the previous block and this one."""
        if visit.before is None:
            return x
        assert isinstance(visit.before, Norm)
        return self._norm(self._round(x), visit.before)

    def block(self, x: Floats, loop: int, block: int, first_input: Floats) -> Floats:
        """Compute a block. `first_input` is what it was given in the first loop."""
        heads, first = self.heads(x, block), self.first_heads(first_input, loop, block)
        return self.finish(x, self.mix(heads, first, block, self.window(loop, block)), block)

    def logits(self, x: Floats) -> Floats:
        head = self.decoder.head
        matrix = "token_embedding" if head.tied else "language_model_head"
        return self._times(self._project(self._norm(x, head.norm), matrix), head.multiplier)

    def is_gated(self, block: int) -> bool:
        """Whether the block's later loops also attend to its first."""
        return isinstance(self._attention(block), GatedLoopAttention)

    def window(self, loop: int, block: int) -> int | None:
        attention = self._attention(block)
        if loop and isinstance(attention, GatedLoopAttention):
            return attention.loop_window
        return attention.window

    def heads(self, x: Floats, block: int) -> Heads:
        attention, prefix = self._attention(block), f"blocks.{block}."
        x = self._norm(self._round(x), self.decoder.blocks[block].attention_norm, prefix)
        query, key, value = (
            self._project(x, f"{prefix}attention.{name}").reshape(len(x), -1, attention.head_width)
            for name in Heads._fields
        )
        if norms := attention.head_norms():
            query, key = self._norm(query, norms[0], prefix), self._norm(key, norms[1], prefix)
        if attention.scale is not None:
            query = self._times(query, attention.scale / attention.head_width**-0.5)
        query, key = self._rotate(query, attention.rope), self._rotate(key, attention.rope)
        return Heads(query, self.rounding.cached(key), self.rounding.cached(value))

    def first_heads(self, first_input: Floats, loop: int, block: int) -> Heads | None:
        """Give the first loop's heads, if this loop attends to them."""
        return self.heads(first_input, block) if loop and self.is_gated(block) else None

    def mix(
        self, heads: Heads, first: Heads | None, block: int, window: int | None, start: int = 0
    ) -> Floats:
        """Attend for the tokens from `start`. A gated later loop also attends to the `first`."""
        query = heads.query[start:]
        mixed = self._attend(query, heads, window)
        if first is not None:
            weight, bias = (
                self._small(f"blocks.{block}.loop_gate.{n}") for n in ("weight", "bias")
            )
            gate = _sigmoid((query * weight).sum(axis=2) + bias)[..., None]
            mixed = gate * self._attend(query, first, None) + (1 - gate) * mixed
        return self._round(mixed).reshape(len(query), -1)

    def finish(self, x: Floats, mixed: Floats, block: int) -> Floats:
        """Compute the rest of a block, where each token stands alone."""
        parts, prefix = self.decoder.blocks[block], f"blocks.{block}."

        def branch(x: Floats, matrix: str) -> Floats:
            return self._times(self._project(x, prefix + matrix), parts.residual_multiplier)

        x = self._round(self._round(x) + branch(mixed, "attention.output"))
        for run in runs(len(x), _TOKENS_AT_ONCE):
            normed = self._norm(x[run], parts.feed_forward_norm, prefix)
            gate, up = (self._project(normed, f"{prefix}feed_forward.{n}") for n in ("gate", "up"))
            opened = self._round(gate * self._round(_sigmoid(gate)))
            x[run] += branch(self._round(opened * up), "feed_forward.down")
        return self._round(x)

    def _attention(self, block: int) -> Attention:
        attention = self.decoder.blocks[block].attention
        assert isinstance(attention, Attention)
        return attention

    def _attend(self, query: Floats, heads: Heads, window: int | None) -> Floats:
        """The queries are the last tokens. Each sees itself and the `window` - 1 before it."""
        count, key_heads, width = heads.key.shape
        skipped, reach = count - len(query), window or count
        attended = np.empty_like(query)
        for run in runs(len(query), _TOKENS_AT_ONCE):
            asking = np.arange(run.start, run.stop) + skipped
            seen = slice(max(asking[0] - reach + 1, 0), asking[-1] + 1)
            age = asking[:, None] - np.arange(count)[seen]
            hidden = np.where((age >= 0) & (age < reach), 0, -np.inf).astype(np.float32)
            for head in range(query.shape[1]):
                shared = head * key_heads // query.shape[1]
                scores = query[run, head] @ heads.key[seen, shared].T * width**-0.5 + hidden
                shares = np.exp(scores - scores.max(axis=1, keepdims=True))
                weighted = self._round(shares) @ heads.value[seen, shared]
                attended[run, head] = weighted / shares.sum(axis=1)[:, None]
        return attended

    def _rotate(self, x: Floats, rope: Rope) -> Floats:
        speeds, amplitude = speeds_and_amplitude(rope)
        angles = self.rounding.angles(len(x), speeds)[:, None]
        waves = ((amplitude * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
        cos, sin = (np.tile(self._round(wave), 2) for wave in waves)
        real, imaginary = np.split(x, 2, axis=2)
        turned = np.concatenate([-imaginary, real], axis=2)
        return self._round(self._round(x * cos) + self._round(turned * sin))

    def _norm(self, x: Floats, norm: Norm, prefix: str = "") -> Floats:
        mean_square = np.square(x).mean(axis=-1, keepdims=True)
        normed: Floats = x / np.sqrt(mean_square + norm.epsilon)
        return self._round(self._round(normed) * self._small(f"{prefix}{norm.name}.scale"))

    def _project(self, x: Floats, name: str) -> Floats:
        self.watch(f"{name}.weight", x)
        if product := self.products.get(f"{name}.weight"):
            x, matrix = product.rounded(x, self.rounding), product.matrix
        else:
            x, matrix = self.rounding.product_input(x), self.weights[f"{name}.weight"]
        y = np.empty((len(x), matrix.shape[0]), np.float32)
        for run, rows in read_rows(matrix):
            y[:, run] = self._round(x @ rows.T)
        return self._round(y + self._small(f"{name}.bias")) if f"{name}.bias" in self.weights else y

    def _times(self, x: Floats, factor: float) -> Floats:
        if factor == 1:
            return x
        return self._round(x * self._round(np.array([factor], np.float32)))

    def _small(self, name: str) -> Floats:
        weight = self.weights[name]
        return self._round(weight.rows(0, weight.shape[0]).astype(np.float32))

    def _round(self, x: Floats) -> Floats:
        return self.rounding.activation(x)


def _sigmoid(x: Floats) -> Floats:
    # Any lower, and the power would overflow.
    shares: Floats = np.reciprocal(1 + np.exp(-np.maximum(x, -80)))
    return shares
