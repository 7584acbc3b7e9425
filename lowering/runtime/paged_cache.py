"""A cache made of pages in its session's pool. Any mix of such caches can share a run."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.cache import CHUNK_TOKENS, Cache, Feed
from lowering.runtime.engine import Engine, reporting
from lowering.runtime.pool import PAGE_SLOTS, Page, Pool, pages_for
from lowering.storage.interface import Interface


class PagedCache(Cache):
    def __init__(self, pool: Pool, pages: list[Page]) -> None:
        self._pool, self._pages = pool, pages

    @staticmethod
    def groups(lengths: list[int], free_padding: int) -> list[list[int]]:
        """Group the prompts in order, whatever their lengths, with no more than fill one run."""
        rows, most = list(range(len(lengths))), CHUNK_TOKENS["cpu"]
        return [rows[first : first + most] for first in rows[::most]]

    @classmethod
    def empty(cls, engine: Engine, count: int) -> list[Self]:
        return [cls(engine.pool, []) for _ in range(count)]

    @classmethod
    def fill(cls, engine: Engine, feeds: Mapping[Self, Feed]) -> None:
        work = [(feed, cache._reserve(feed)) for cache, feed in feeds.items()]
        with reporting(engine.folder), engine.pool.binding() as binding:
            for chunks in _runs(work):
                logits, start = binding.run(_inputs(chunks, engine.interface))[0], 0
                for chunk in chunks:
                    chunk.feed.keep(logits[start : start + chunk.scored], chunk.to_follow)
                    start += chunk.scored

    def fork(self) -> Self:
        """Make a cache that shares these pages. Whichever writes to one copies it first."""
        for page in self._pages:
            page.shared = True
        return type(self)(self._pool, self._pages.copy())

    def _reserve(self, feed: Feed) -> list[int]:
        """Get pages of its own wherever the feed will write, and return all the pages' numbers."""
        pool, pages, end = self._pool, self._pages, pages_for(len(feed.ids))
        del pages[end:]
        while len(pages) < min(end, max(pool.cycles)):
            pages.append(pool.new_page())
        for written in range(feed.cached // PAGE_SLOTS, end):
            for cycle in pool.cycles:
                if pages[place := written % cycle].shared:
                    pages[place] = pool.copy(pages[place], place)
        return [page.number for page in pages]


class _Chunk(NamedTuple):
    """The part of a feed that goes in one run."""

    feed: Feed
    pages: list[int]
    start: int
    end: int

    @property
    def to_follow(self) -> int:
        return len(self.feed.ids) - self.end

    @property
    def scored(self) -> int:
        return min(max(len(self.feed.logits) - self.to_follow, 0), self.end - self.start)


def _runs(work: list[tuple[Feed, list[int]]]) -> Iterator[list[_Chunk]]:
    """Cut each feed as it would be cut alone, and gather the chunks until they fill a run.

    A whole chunk fills one, so no run holds two chunks of the same sequence.
    """
    run, tokens, most = list[_Chunk](), 0, CHUNK_TOKENS["cpu"]
    for feed, pages in work:
        for start in range(feed.cached, len(feed.ids), most):
            run.append(chunk := _Chunk(feed, pages, start, min(start + most, len(feed.ids))))
            tokens += chunk.end - start
            if tokens >= most:
                yield run
                run, tokens = [], 0
    if run:
        yield run


def _inputs(chunks: list[_Chunk], interface: Interface) -> dict[str, NDArray[np.int64]]:
    ids = np.concatenate([one.feed.ids[one.start : one.end] for one in chunks])[None]
    table = [(one.end - one.start, one.end, len(one.feed.logits), one.to_follow) for one in chunks]
    width = max(len(one.pages) for one in chunks)
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.concatenate([np.arange(one.start, one.end) for one in chunks])[None],
        "sequences": np.array(table),
        "pages": np.array([one.pages + [-1] * (width - len(one.pages)) for one in chunks]),
    }
    if interface.rope_switch:
        lengths = [len(one.feed.ids) for one in chunks]
        inputs["final_lengths"] = np.repeat(lengths, inputs["sequences"][:, 0])[None]
    return inputs
