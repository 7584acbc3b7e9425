"""Codes that are packed into 32-bit words."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def word_count(code_count: int, bits: int) -> int:
    return -(-code_count * bits // 32)


def unpack(words: NDArray[Any], bits: int, count: int) -> NDArray[np.uint8]:
    """Give the first `count` codes of each row. A row is a stream of bits, the lowest first."""
    packed = np.ascontiguousarray(words).view(np.uint8)
    # A cycle is the fewest bytes that hold a whole number of codes.
    cycle_bytes, cycle_codes = bits // math.gcd(bits, 8), 8 // math.gcd(bits, 8)
    if short := -packed.shape[1] % cycle_bytes:
        packed = np.pad(packed, ((0, 0), (0, short)))
    cycles = packed.reshape(len(packed), -1, cycle_bytes)
    codes = np.empty((*cycles.shape[:2], cycle_codes), np.uint8)
    for place in range(cycle_codes):
        byte, shift = divmod(place * bits, 8)
        code = cycles[..., byte] >> shift
        if shift + bits > 8:
            code |= cycles[..., byte + 1] << 8 - shift
        codes[..., place] = code & (1 << bits) - 1
    return codes.reshape(len(packed), -1)[:, :count]
