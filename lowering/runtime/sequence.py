"""Growing sequences of tokens, each with its own cache, and feeding several in the same runs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowering.errors import LoweringError
from lowering.runtime.cache import Cache, Feed
from lowering.runtime.engine import Engine
from lowering.runtime.padded_cache import PaddedCache
from lowering.runtime.paged_cache import PagedCache
from lowering.runtime.token_ids import checked_rows


class _State(NamedTuple):
    """A sequence's tokens, and how many of them its KV cache holds.

    A cache that cannot be trusted is filled again from the tokens. A state is only ever replaced
    whole, so an interrupt at any point leaves a consistent one.
    """

    ids: NDArray[np.int64]
    cached: int = 0
    """How many of the tokens the cache is known to hold."""
    earliest: int = 0
    """The fewest tokens that the cache can be taken back to."""


class Sequence:
    """A list of tokens with its own KV cache, which can be extended, rewound and forked.

    Use each sequence from one thread at a time. A feed that fails appends nothing.
    """

    def __init__(self, engine: Engine, cache: Cache | None = None) -> None:
        self.engine = engine
        self._cache = cache or _cache_type(engine).empty(engine, 1)[0]
        self._state = _State(np.zeros(0, np.int64))

    def __len__(self) -> int:
        return len(self._state.ids)

    @property
    def ids(self) -> list[int]:
        tokens: list[int] = self._state.ids.tolist()
        return tokens

    @property
    def cached(self) -> int:
        """How many of the tokens the next feed will not have to run again."""
        return self._state.cached

    def feed(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Append the ids, and return the last one's logits: [vocabulary]."""
        rows = checked_rows([ids], self.engine.interface.vocabulary_size)
        return next_logits([self], rows)[0, :]

    def score(self, ids: ArrayLike) -> NDArray[np.float32]:
        """Append the ids, and return the logits of each: [tokens, vocabulary]."""
        (row,) = checked_rows([ids], self.engine.interface.vocabulary_size)
        logits = np.empty((len(row), self.engine.interface.vocabulary_size), np.float32)
        feed_together([self], [row], [logits])
        return logits

    def rewind(self, length: int) -> None:
        """Keep only the first `length` tokens."""
        if length not in range(len(self) + 1):
            raise LoweringError(f"a sequence of {len(self)} tokens cannot be rewound to {length}")
        (ids, cached, earliest), length = self._state, int(length)
        cached = min(cached, length) if length >= earliest else 0
        self._state = _State(ids[:length], cached, earliest)

    def fork(self) -> "Sequence":
        """Return a sequence with the same tokens, which need not be run again."""
        forked = Sequence(self.engine, self._cache.fork())
        forked._state = self._state
        return forked

    @contextmanager
    def left_alone(self) -> Iterator[None]:
        """Raise an error if the sequence was changed meanwhile, as while a reply was paused."""
        before = self._state
        yield
        if self._state is not before:
            raise LoweringError(
                "this reply cannot go on, as its sequence has since been used for something else; "
                "give each unfinished reply a sequence of its own"
            )


def grouped_sequences(
    engine: Engine, lengths: list[int], free_padding: int
) -> Iterator[tuple[list[int], list[Sequence]]]:
    """Yield groups of new sequences that run well together, with the indices of their prompts.

    Where the export pads its batches, a prompt joins a group for up to `free_padding` more tokens.
    """
    kind = _cache_type(engine)
    for group in kind.groups(lengths, free_padding):
        yield group, [Sequence(engine, cache) for cache in kind.empty(engine, len(group))]


def next_logits(sequences: list[Sequence], rows: Iterable[ArrayLike]) -> NDArray[np.float32]:
    """Feed the sequences together, and return each one's last logits: [sequences, vocabulary]."""
    logits = np.empty((len(sequences), sequences[0].engine.interface.vocabulary_size), np.float32)
    feed_together(sequences, rows, logits[:, None])
    return logits


def feed_together(
    sequences: list[Sequence], rows: Iterable[ArrayLike], logits: Iterable[NDArray[np.float32]]
) -> None:
    """Append checked ids to each sequence, and fill its array with the logits of the last of them.

    With paged caches these may be any of one session's sequences, each with any number of ids.
    Otherwise they must be of one group, in its order, and get equally many ids after the first.
    """
    engine = sequences[0].engine
    interface, has_rings = engine.interface, engine.has_rings
    feeds, after = {}, []
    for sequence, row, wanted in zip(sequences, rows, logits, strict=True):
        known, cached, earliest = sequence._state
        ids = np.concatenate([known, row])
        if len(ids) > (limit := interface.maximum_context):
            raise LoweringError(f"{len(ids)} tokens do not fit in the model's context of {limit}")
        earliest = earliest if cached else 0
        if has_rings:
            earliest = max(earliest, len(ids) - interface.spare_slots)
        if (switch := interface.rope_switch) and len(ids) > switch:
            # Keys from one side of the switch are of no use on the other.
            cached, earliest = cached if cached > switch else 0, max(earliest, switch + 1)
        after.append(_State(ids, len(ids), earliest))
        feeds[sequence._cache] = Feed(ids, cached, wanted)

    if has_rings or interface.rope_switch:
        # If a run is interrupted, it may have overwritten the cache's older entries.
        for sequence in sequences:
            sequence._state = _State(sequence._state.ids)
    _cache_type(engine).fill(engine, feeds)
    if not all(np.isfinite(feed.logits).all() for feed in feeds.values()):
        wider = "bf16 or fp32" if engine.manifest.activations == "float16" else "fp32"
        raise LoweringError(
            f"{engine.folder}: the logits hold NaN or infinity; if the model's values "
            f"pass float16's 65504, export it with the precision {wider}"
        )
    for sequence, state in zip(sequences, after, strict=True):
        sequence._state = state


def _cache_type(engine: Engine) -> type[Cache]:
    """Choose paged caches if our kernels run the export, and otherwise padded ones.

    An op's body copies its cache at each run, and so would copy the whole of a shared pool.
    """
    return PagedCache if engine.kernels and "pages" in engine.interface.inputs else PaddedCache
