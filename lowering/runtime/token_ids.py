"""Token ids: checking users' lists of them, and comparing two."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError


def checked_rows(rows: Iterable[ArrayLike], vocabulary_size: int) -> list[NDArray[np.int64]]:
    if not (checked := [_checked(row, vocabulary_size) for row in rows]):
        raise LoweringError("the batch is empty")
    return checked


def rectangle(rows: object) -> NDArray[Any]:
    try:
        array = np.asarray(rows)
    except ValueError:
        raise LoweringError("with an attention_mask, every row must be of one length") from None
    if array.ndim != 2:
        raise LoweringError(f"a batch must be [batch, tokens], not {list(array.shape)}")
    return array


def shared_length(first: list[int], second: list[int]) -> int:
    """Count the tokens at the start of two lists that are the same."""
    length = min(len(first), len(second))
    if first[:length] == second[:length]:
        return length
    return next(i for i in range(length) if first[i] != second[i])


def _checked(row: ArrayLike, vocabulary_size: int) -> NDArray[np.int64]:
    try:
        ids = np.asarray(row)
    except ValueError as error:
        raise LoweringError(f"a sequence must be a flat list of token ids: {error}") from None
    if ids.size == 0:
        raise LoweringError("the prompt is empty: the model needs at least one token")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        raise LoweringError(
            f"a sequence must be a flat list of whole token ids, not {ids.dtype} of shape "
            f"{list(ids.shape)}"
        )
    if (outside := ids[(ids < 0) | (ids >= vocabulary_size)]).size:
        raise LoweringError(f"token id {outside[0]} is outside the vocabulary of {vocabulary_size}")
    return ids.astype(np.int64)
