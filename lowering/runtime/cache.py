"""What a sequence asks of its KV cache, whichever way the export lets caches be laid out."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.engine import Engine

CHUNK_TOKENS = {"cpu": 512, "cuda": 2048}
"""A long prompt goes in chunks, which bounds the memory that its activations take. A GPU needs more
tokens than a processor to be kept busy."""


class Feed(NamedTuple):
    """The work that brings one sequence's cache up to date."""

    ids: NDArray[np.int64]
    """All the sequence's tokens."""
    cached: int
    """How many of them the cache holds already."""
    logits: NDArray[np.float32]
    """[scored, vocabulary], to be filled with the logits of the last tokens."""

    def keep(self, logits: NDArray[np.float32], to_follow: int) -> None:
        """Copy what is wanted of the logits of a chunk, after which `to_follow` tokens come."""
        end = len(self.logits) - to_follow
        if (count := min(len(logits), end)) > 0:
            self.logits[end - count : end] = logits[-count:]


class Cache(ABC):
    """One sequence's keys and values."""

    @staticmethod
    @abstractmethod
    def groups(lengths: list[int], free_padding: int) -> list[list[int]]:
        """Sort prompts of these lengths, by their indices, into groups that run well together."""

    @classmethod
    @abstractmethod
    def empty(cls, engine: Engine, count: int) -> list[Self]:
        """Make the caches of one group."""

    @classmethod
    @abstractmethod
    def fill(cls, engine: Engine, feeds: Mapping[Self, Feed]) -> None:
        """Run the graph until each cache holds all its sequence's tokens."""

    @abstractmethod
    def fork(self) -> Self:
        """Make a cache with the same contents, which goes its own way from here."""
