"""GGUF's quantized blocks, unpacked into our layouts with every code and scale unchanged."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from lowering.weights.layouts import Layout, Quantized

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class _Format:
    layout: Layout
    scales: slice
    """Where a block keeps its float16 scale, and then its offset if it has one."""
    codes: Callable[[Bytes], Bytes]
    """[blocks, bytes] -> [blocks, span]"""
    multipliers: Callable[[Bytes], NDArray[np.int8]] | None = None


def _fields(packed: Bytes, bits: int, run: int) -> Bytes:
    """Each run of bytes gives all its lowest fields, then all the next ones, and so on."""
    # Shifting eight bytes at a time is several times faster, and the mask cuts off what spills.
    words = np.ascontiguousarray(packed).view(np.uint64)
    mask = np.uint64(0x0101010101010101 * (2**bits - 1))
    fields = [(words >> np.uint64(shift) & mask).view(f"V{run}") for shift in range(0, 8, bits)]
    return np.stack(fields, axis=-1).view(np.uint8).reshape(len(packed), -1)


def _four_bits(blocks: Bytes) -> Bytes:
    return _fields(blocks[:, -16:], 4, run=16)


def _five_bits(blocks: Bytes) -> Bytes:
    fifth = np.unpackbits(blocks[:, -20:-16].ravel(), bitorder="little").reshape(-1, 32)
    return _four_bits(blocks) | fifth * np.uint8(16)


def _eight_bits(blocks: Bytes) -> Bytes:
    """They are signed in the file, and ours count up from -128."""
    return blocks[:, 2:] ^ np.uint8(128)


def _four_bits_k(blocks: Bytes) -> Bytes:
    return _fields(blocks[:, -128:], 4, run=32)


def _five_bits_k(blocks: Bytes) -> Bytes:
    return _four_bits_k(blocks) | _fields(blocks[:, 16:48], 1, run=32) * np.uint8(16)


def _six_bits_k(blocks: Bytes) -> Bytes:
    high = _fields(blocks[:, 128:192], 2, run=32)
    return _fields(blocks[:, :128], 4, run=64) | high * np.uint8(16)


def _six_bit_multipliers(blocks: Bytes) -> NDArray[np.int8]:
    """Eight pairs in 12 bytes. The last four borrow their top bits from the first four's bytes."""
    first = blocks[:, 4:12].reshape(-1, 2, 4)
    last = np.stack([blocks[:, 12:16] & 15, blocks[:, 12:16] >> 4], axis=1) | first >> 6 << 4
    pairs = np.concatenate([first & 63, last], axis=2).transpose(0, 2, 1).astype(np.int8, order="C")
    pairs[..., 1] *= -1  # GGUF subtracts its offset
    return pairs


def _eight_bit_multipliers(blocks: Bytes) -> NDArray[np.int8]:
    return blocks[:, 192:208].astype(np.int8)


_FORMATS = {
    "Q4_0": _Format(Layout(4), slice(2), _four_bits),
    "Q4_1": _Format(Layout(4, offsets=True), slice(4), _four_bits),
    "Q5_0": _Format(Layout(5), slice(2), _five_bits),
    "Q5_1": _Format(Layout(5, offsets=True), slice(4), _five_bits),
    "Q8_0": _Format(Layout(8), slice(2), _eight_bits),
    "Q4_K": _Format(Layout(4, 256, offsets=True), slice(4), _four_bits_k, _six_bit_multipliers),
    "Q5_K": _Format(Layout(5, 256, offsets=True), slice(4), _five_bits_k, _six_bit_multipliers),
    "Q6_K": _Format(Layout(6, 256), slice(208, 210), _six_bits_k, _eight_bit_multipliers),
}
LAYOUTS = {GGMLQuantizationType[name]: form.layout for name, form in _FORMATS.items()}


def unpack(rows: Bytes, kind: GGMLQuantizationType) -> Quantized:
    form, blocks = _FORMATS[kind.name], rows.reshape(-1, GGML_QUANT_SIZES[kind][1])
    by_term = len(rows), -1, form.layout.terms
    return Quantized(
        form.layout,
        codes=form.codes(blocks).reshape(len(rows), -1),
        scales=blocks[:, form.scales].view(np.float16).copy().reshape(by_term),
        multipliers=form.multipliers(blocks).reshape(by_term) if form.multipliers else None,
    )
