"""Quantized weights: one family of layouts, for our quantizer's output and GGUF's types alike.

Along a row, weights come in groups of 32 (16 at 6 bits), and groups come in spans. A weight is

    scale * (code - 2 ** (bits - 1))      or, in a layout with offsets,      scale * code + offset

Each span has a float16 scale and offset. In a span of several groups, each group multiplies them by
signed bytes of its own.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Layout:
    bits: Literal[4, 5, 6, 8]
    span: Literal[32, 64, 128, 256] = 32
    offsets: bool = False

    @property
    def group(self) -> int:
        return 16 if self.bits == 6 else 32

    @property
    def terms(self) -> int:
        """A scale, and perhaps an offset."""
        return 1 + self.offsets

    @property
    def multiplied(self) -> bool:
        return self.span > self.group

    @property
    def span_bytes(self) -> int:
        multipliers = self.span // self.group * self.multiplied
        return self.terms * (2 + multipliers) + self.span * self.bits // 8


@dataclass(frozen=True)
class Quantized:
    """Some rows of a matrix whose width is a multiple of the span."""

    layout: Layout
    codes: NDArray[np.uint8]
    """[rows, width], each below 2 ** bits."""
    scales: NDArray[np.float16]
    """[rows, spans, terms]"""
    multipliers: NDArray[np.int8] | None = None
    """[rows, groups, terms], in a layout that is `multiplied`."""

    def group_terms(self) -> NDArray[np.float32]:
        """Each group's own scale, and offset: [rows, groups, terms]. Float32 holds them exactly."""
        terms = self.scales.astype(np.float32)
        if self.multipliers is None:
            return terms
        return terms.repeat(self.layout.span // self.layout.group, axis=1) * self.multipliers

    def dequantized(self) -> NDArray[np.float32]:
        layout, terms = self.layout, self.group_terms()
        values = self.codes.reshape(len(terms), -1, layout.group).astype(np.float32)
        if not layout.offsets:
            values -= 1 << layout.bits - 1
        values *= terms[..., :1]
        if layout.offsets:
            values += terms[..., 1:]
        return values.reshape(self.codes.shape)
