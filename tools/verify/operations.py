"""The reference's arithmetic in plain NumPy, with the rounding that an export may do.

Activations are [tokens, width]. A matrix is read a few rows at a time, and never kept.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lowering.tools.verify.products import Product
from lowering.tools.verify.rounding import Floats, Rounding
from lowering.weights.lazy import Weight

_PIECE_ELEMENTS = 1 << 22
_TOKENS_AT_ONCE = 512
_EXACT = Rounding()


def runs(count: int, longest: int | None = None) -> Iterator[slice]:
    step = longest or _TOKENS_AT_ONCE
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def read_rows(weight: Weight) -> Iterator[tuple[slice, Floats]]:
    """The same runs of rows for any two weights of one shape. A vector is a column."""
    width = weight.shape[1] if len(weight.shape) > 1 else 1
    for run in runs(weight.shape[0], max(_PIECE_ELEMENTS // width, 1)):
        rows = weight.rows(run.start, run.stop)
        yield run, rows.astype(np.float32, copy=False).reshape(-1, width)


def sigmoid(x: Floats) -> Floats:
    # Any lower, and the power would overflow.
    shares: Floats = np.reciprocal(1 + np.exp(-np.maximum(x, -80)))
    return shares


@dataclass(frozen=True)
class Operations:
    weights: Mapping[str, Weight]
    rounding: Rounding = _EXACT
    products: Mapping[str, Product] = field(default_factory=dict)
    """For a quantized export: by the name of each matrix, how it is multiplied."""
    watch: Callable[[str, Floats], None] = lambda matrix, x: None
    """Is shown each product's input."""

    def look_up(self, ids: list[int], name: str) -> Floats:
        table = self.weights[f"{name}.weight"]
        rows = {token: table.rows(token, token + 1)[0] for token in sorted(set(ids))}
        return self.round(np.array([rows[token] for token in ids], np.float32))

    def project(self, x: Floats, name: str, outputs: range | None = None) -> Floats:
        """Multiply by a matrix, or by some rows of one that has no bias."""
        self.watch(f"{name}.weight", x)
        if product := self.products.get(f"{name}.weight"):
            x, matrix = product.rounded(x, self.rounding), product.matrix
        else:
            x, matrix = self.rounding.product_input(x), self.weights[f"{name}.weight"]
        matrix = matrix.section(outputs.start, len(outputs)) if outputs else matrix
        y = np.empty((len(x), matrix.shape[0]), np.float32)
        for run, rows in read_rows(matrix):
            y[:, run] = self.round(x @ rows.T)
        return self.round(y + self.small(f"{name}.bias")) if f"{name}.bias" in self.weights else y

    def normalize(self, x: Floats, width: int, epsilon: float, scale: Floats) -> Floats:
        """Apply RMSNorm to each run of `width` channels."""
        cut = x.reshape(-1, width)
        normed = cut / np.sqrt(np.square(cut).mean(axis=1, keepdims=True) + epsilon)
        return self.round(self.round(normed) * scale).reshape(x.shape)

    def open(self, gate: Floats, up: Floats, gelu: bool) -> Floats:
        share = (
            (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3))) / 2
            if gelu
            else sigmoid(gate)
        )
        return self.round(self.round(gate * self.round(share)) * up)

    def cap(self, x: Floats, cap: float | None) -> Floats:
        return self.round(self.round(np.tanh(self.round(x / cap))) * cap) if cap else x

    def rotate(self, x: Floats, speeds: NDArray[np.float64], amplitude: float) -> Floats:
        """Turn the first channels of each of [tokens, heads, head width], a pair for each speed."""
        angles = self.rounding.angles(len(x), speeds)[:, None]
        waves = ((amplitude * wave(angles)).astype(np.float32) for wave in (np.cos, np.sin))
        cos, sin = (np.tile(self.round(wave), 2) for wave in waves)
        real, imaginary, rest = np.split(x, [len(speeds), 2 * len(speeds)], axis=2)
        kept, turned = (
            np.concatenate(two, axis=2) for two in ([real, imaginary], [-imaginary, real])
        )
        rotated = self.round(self.round(kept * cos) + self.round(turned * sin))
        return np.concatenate([rotated, rest], axis=2)

    def attend(
        self, query: Floats, key: Floats, value: Floats, window: int | None, cap: float | None
    ) -> Floats:
        """The queries are the last tokens. Each sees itself and the `window` - 1 before it."""
        count, key_heads, width = key.shape
        skipped, reach = count - len(query), window or count
        attended = np.empty_like(query)
        for run in runs(len(query)):
            asking = np.arange(run.start, run.stop) + skipped
            seen = slice(max(asking[0] - reach + 1, 0), asking[-1] + 1)
            age = asking[:, None] - np.arange(count)[seen]
            hidden = np.where((age >= 0) & (age < reach), 0, -np.inf).astype(np.float32)
            for head in range(query.shape[1]):
                shared = head * key_heads // query.shape[1]
                scores = query[run, head] @ key[seen, shared].T * width**-0.5
                scores = (cap * np.tanh(scores / cap) if cap else scores) + hidden
                shares = np.exp(scores - scores.max(axis=1, keepdims=True))
                weighted = self.round(shares) @ value[seen, shared]
                attended[run, head] = weighted / shares.sum(axis=1)[:, None]
        return attended

    def times(self, x: Floats, factor: float) -> Floats:
        return x if factor == 1 else self.round(x * self.number(factor))

    def number(self, value: float) -> Floats:
        return self.round(np.array([value], np.float32))

    def small(self, name: str) -> Floats:
        return self.round(self.weights[name].whole().astype(np.float32))

    def round(self, x: Floats) -> Floats:
        return self.rounding.activation(x)
