"""A decoder in plain NumPy, with no cache. It shares no code with the builder or the passes.

Activations are [tokens, width]. A matrix is read a few rows at a time, and never kept.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lowering.model.spec import Spec
from lowering.tools.verify.products import Product
from lowering.tools.verify.rotary import speeds_and_amplitude
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.weights.lazy import Weight

_PIECE_ELEMENTS = 1 << 22
_TOKENS_AT_ONCE = 512
_EXACT = Rounding()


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


@dataclass(frozen=True)
class Reference:
    spec: Spec
    weights: Mapping[str, Weight]
    rounding: Rounding = _EXACT
    products: Mapping[str, Product] = field(default_factory=dict)
    """For a quantized export: by the name of each matrix, how it is multiplied."""
    watch: Callable[[str, Floats], None] = lambda matrix, x: None
    """Is shown each product's input."""

    def embed(self, ids: list[int]) -> Floats:
        table = self.weights["token_embedding.weight"]
        rows = {token: table.rows(token, token + 1)[0] for token in sorted(set(ids))}
        return self._round(np.array([rows[token] for token in ids], np.float32))

    def block(self, x: Floats, loop: int, block: int, first_input: Floats) -> Floats:
        """`first_input` is what this block was given in the first loop."""
        heads = self.heads(x, block)
        first = self.heads(first_input, block) if loop else None
        return self.finish(x, self.mix(heads, first, block, self.window(loop, block)), block)

    def logits(self, x: Floats) -> Floats:
        head = "token_embedding" if self.spec.tied_embeddings else "language_model_head"
        return self._project(self._norm(x, "final_norm"), head)

    def window(self, loop: int, block: int) -> int | None:
        spec = self.spec
        if loop:
            return spec.loop_window
        slides = spec.windowed_blocks is None or block in spec.windowed_blocks
        return spec.sliding_window if slides else None

    def heads(self, x: Floats, block: int) -> Heads:
        name = f"blocks.{block}.attention"
        x = self._norm(self._round(x), f"{name}_norm")
        query, key, value = (
            self._project(x, f"{name}.{part}").reshape(len(x), -1, self.spec.width_per_head)
            for part in Heads._fields
        )
        if self.spec.query_key_norm:
            query, key = (
                self._norm(query, f"{name}.query_norm"),
                self._norm(key, f"{name}.key_norm"),
            )
        cached = self.rounding.cached
        return Heads(self._rotate(query), cached(self._rotate(key)), cached(value))

    def mix(
        self, heads: Heads, first: Heads | None, block: int, window: int | None, start: int = 0
    ) -> Floats:
        """Attention for the tokens from `start`. A later loop also attends to the `first`."""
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
        """The rest of a block, where each token stands alone."""
        name = f"blocks.{block}.feed_forward"
        x = self._round(self._round(x) + self._project(mixed, f"blocks.{block}.attention.output"))
        for run in runs(len(x), _TOKENS_AT_ONCE):
            normed = self._norm(x[run], f"{name}_norm")
            gate, up = self._project(normed, f"{name}.gate"), self._project(normed, f"{name}.up")
            opened = self._round(gate * self._round(_sigmoid(gate)))
            x[run] += self._project(self._round(opened * up), f"{name}.down")
        return self._round(x)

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

    def _rotate(self, x: Floats) -> Floats:
        speeds, amplitude = speeds_and_amplitude(self.spec)
        angles = self.rounding.angles(len(x), speeds)[:, None]
        waves = ((amplitude * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
        cos, sin = (np.tile(self._round(wave), 2) for wave in waves)
        real, imaginary = np.split(x, 2, axis=2)
        turned = np.concatenate([-imaginary, real], axis=2)
        return self._round(self._round(x * cos) + self._round(turned * sin))

    def _norm(self, x: Floats, name: str) -> Floats:
        mean_square = np.square(x).mean(axis=-1, keepdims=True)
        normed: Floats = x / np.sqrt(mean_square + self.spec.rms_norm_epsilon)
        return self._round(self._round(normed) * self._small(f"{name}.scale"))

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

    def _small(self, name: str) -> Floats:
        weight = self.weights[name]
        return self._round(weight.rows(0, weight.shape[0]).astype(np.float32))

    def _round(self, x: Floats) -> Floats:
        return self.rounding.activation(x)


def _sigmoid(x: Floats) -> Floats:
    # Any lower, and the power would overflow.
    shares: Floats = np.reciprocal(1 + np.exp(-np.maximum(x, -80)))
    return shares
