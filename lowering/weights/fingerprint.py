"""A quick way to tell which checkpoint an export came from."""

import hashlib
from collections.abc import Mapping

from lowering.weights.lazy import Weight


def fingerprint(weights: Mapping[str, Weight]) -> str:
    """Covers each weight's name, shape, and first and last rows. It is no check of every byte."""
    digest = hashlib.sha256()
    for name, weight in weights.items():
        digest.update(f"{name}{weight.shape}".encode())
        for row in (0, weight.shape[0] - 1):
            digest.update(weight.widened().rows(row, row + 1).tobytes())
    return digest.hexdigest()
