"""From each stored layout back to the rows of an [out, in] matrix."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lowering.ops.cpu.panels import PANEL_WIDTH
from lowering.tools.verify.rounding import Floats
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.rotated import LEVELS, Bits


def from_panels(panels: NDArray[Any]) -> NDArray[Any]:
    """[panels, in, 32] -> [panels * 32, in]"""
    return panels.swapaxes(1, 2).reshape(-1, panels.shape[1])


def from_quantized_panels(panels: NDArray[np.uint8], layout: Layout) -> Floats:
    """The layout that `ops.quantized_panels` describes."""
    code_bytes = PANEL_WIDTH * layout.span * layout.bits // 8
    scales, multipliers, lines = np.split(panels, [2 * PANEL_WIDTH * layout.terms, -code_bytes], 2)
    return Quantized(
        layout,
        _codes(_by_row(lines, np.uint32, layout.bits)),
        _by_row(scales, np.float16, layout.terms),
        _by_row(multipliers, np.int8, layout.terms) if layout.multiplied else None,
    ).dequantized()


def from_rotated_panels(panels: NDArray[np.uint8], bits: Bits) -> Floats:
    """Give each code's level times its span's scale, which is still mixed and balanced."""
    scales, lines = np.split(panels, [2 * PANEL_WIDTH], 2)
    levels = np.array(LEVELS[bits], np.float32).take(_codes(_by_row(lines, np.uint32, bits)))
    by_span = levels.reshape(len(levels), panels.shape[1], -1)
    by_span *= _by_row(scales, ml_dtypes.bfloat16, 1).astype(np.float32)
    return by_span.reshape(levels.shape)


def _by_row(part: NDArray[np.uint8], dtype: type[Any], last: int) -> NDArray[Any]:
    values = np.ascontiguousarray(part).view(dtype).reshape(len(part), -1, PANEL_WIDTH)
    return from_panels(values).reshape(len(part) * PANEL_WIDTH, -1, last)


def _codes(lines: NDArray[np.uint32]) -> NDArray[np.uint8]:
    """[rows, runs of 32 columns, lines] -> [rows, width]"""

    def part(first_line: int, bits: int) -> NDArray[np.uint32]:
        turn, line = np.divmod(np.arange(8, dtype=np.uint32), np.uint32(bits))
        quads: NDArray[np.uint32] = lines.take(first_line + line, axis=2) >> turn * bits
        return quads & np.uint32(0x01010101 * (2**bits - 1))

    bits = lines.shape[2]
    quads = part(0, bits) if bits in (4, 8) else part(0, 4) | part(4, bits - 4) << 4
    return np.ascontiguousarray(quads).view(np.uint8).reshape(len(lines), -1)


def from_nibbles(
    packed: NDArray[np.uint8], scales: NDArray[Any], offsets: Floats | None, bits: int
) -> Floats:
    """MatMulNBits' layout: [rows, groups, bytes] with the low nibble first, and [rows, groups]."""
    codes = packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=3)
    by_group = codes.reshape(*packed.shape[:2], -1).astype(np.float32)
    values: Floats = (by_group - 2 ** (bits - 1)) * scales.astype(np.float32)[..., None]
    return (values if offsets is None else values + offsets[..., None]).reshape(len(packed), -1)
