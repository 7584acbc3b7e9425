"""One growing sequence of tokens, with its own cache."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError
from lowering.runtime.batch import Batch
from lowering.runtime.engine import Engine
from lowering.runtime.token_ids import padded


class Sequence:
    """Use each sequence from one thread at a time. A feed that fails appends nothing."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._batch = Batch(engine, rows=1)
        self._vocabulary_size = engine.interface.vocabulary_size

    def __len__(self) -> int:
        return self._batch.state.ids.size

    @property
    def ids(self) -> list[int]:
        tokens: list[int] = self._batch.state.ids[0].tolist()
        return tokens

    def feed(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Append the ids, and return the last one's logits: [vocabulary]."""
        return self._batch.feed(*padded([ids], self._vocabulary_size), scored=1)[0, 0, :]

    def score(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Append the ids, and return the logits of each: [tokens, vocabulary]."""
        row, mask = padded([ids], self._vocabulary_size)
        return self._batch.feed(row, mask, scored=row.size)[0, :, :]

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if length not in range(len(self) + 1):
            raise LoweringError(f"a sequence of {len(self)} tokens cannot be rewound to {length}")
        self._batch.rewind(int(length))

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Raise an error if the sequence was changed meanwhile, as while a reply was paused."""
        before = self._batch.state
        yield
        if self._batch.state is not before:
            raise LoweringError(
                "this reply cannot go on, as its sequence has since been used for something else; "
                "give each unfinished reply a sequence of its own"
            )
