"""A cache that is one row of a padded batch, for graphs that take no other kind.

The rows of a group start together and then grow by equal amounts. A row that misses a run is
dropped, and no row can join.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.binding import Binding
from lowering.runtime.buffers import DeviceBuffer, HostBuffer
from lowering.runtime.cache import CHUNK_TOKENS, Cache, Feed
from lowering.runtime.engine import Engine, reporting

_SLOT_STEP, _FEWEST_CHUNK_COLUMNS = 256, 32


@dataclass(eq=False)
class PaddedCache(Cache):
    batch: "PaddedBatch"
    row: int
    padding: int = 0
    """How many columns come before its first token."""

    @staticmethod
    def groups(lengths: list[int], free_padding: int) -> list[list[int]]:
        """Group prompts of similar lengths, since padding costs as much as tokens do."""
        groups: list[list[int]] = []
        for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
            padded_at_most = lengths[row] + lengths[row] // 4 + free_padding
            if not groups or lengths[groups[-1][0]] > padded_at_most:
                groups.append([])
            groups[-1].append(row)
        return groups

    @classmethod
    def empty(cls, engine: Engine, count: int) -> list[Self]:
        types = {declared.name: declared.type for declared in engine.inference.get_inputs()}
        zeros = functools.cache((DeviceBuffer if engine.provider == "cuda" else HostBuffer).zeros)
        buffers = {
            past: zeros((count, cache.heads, 0, cache.head_width), types[past])
            for cache in engine.interface.caches
            for past in cache.names
        }
        batch = PaddedBatch(engine, buffers, count)
        return [cls(batch, row) for row in range(count)]

    @classmethod
    def fill(cls, engine: Engine, feeds: Mapping[Self, Feed]) -> None:
        (batch,) = {cache.batch for cache in feeds}
        if len(feeds) < batch.rows:
            batch.keep_rows([cache.row for cache in feeds])
        if not all(feed.cached for feed in feeds.values()):  # rows can only start again together
            feeds = {cache: feed._replace(cached=0) for cache, feed in feeds.items()}
        longest = max(len(feed.ids) for feed in feeds.values())
        for row, (cache, feed) in enumerate(feeds.items()):
            cache.row = row
            if not feed.cached:
                cache.padding = longest - len(feed.ids)
        (total,) = {cache.padding + len(feed.ids) for cache, feed in feeds.items()}
        first = min(feed.cached and cache.padding + feed.cached for cache, feed in feeds.items())

        ids = np.zeros((len(feeds), total - first), np.int64)
        for row_ids, feed in zip(ids, feeds.values(), strict=True):
            row_ids[feed.cached - len(feed.ids) :] = feed.ids[feed.cached :]
        padding = np.array([[cache.padding] for cache in feeds])
        scored = max(len(feed.logits) for feed in feeds.values())
        step = max(CHUNK_TOKENS[engine.provider] // len(feeds), _FEWEST_CHUNK_COLUMNS)
        if len(feeds) > 1 and not engine.interface.chunked_batches:
            step = total  # onnxruntime's own attention continues a batch only a token at a time

        batch.reserve(total)
        for start in range(first, total, step):
            end = min(start + step, total)
            inputs = {
                "input_ids": np.ascontiguousarray(ids[:, start - first : end - first]),
                "attention_mask": (np.arange(end) >= padding).astype(np.int64),
                "position_ids": np.maximum(np.arange(start, end) - padding, 0),
            }
            if "logit_count" in engine.interface.inputs:
                inputs["logit_count"] = np.array(scored)
                inputs["tokens_to_follow"] = np.array(total - end)
            if engine.interface.rope_switch:
                inputs["final_lengths"] = total - padding
            for feed, logits in zip(feeds.values(), batch.run(inputs, start), strict=True):
                feed.keep(logits, total - end)

    def fork(self) -> Self:
        return type(self)(self.batch.copy_of_row(self.row), 0, self.padding)


class PaddedBatch:
    """The buffers of a group's rows, by the name of each cache input."""

    def __init__(self, engine: Engine, buffers: dict[str, Any], rows: int, room: int = 0) -> None:
        self._engine, self._buffers, self.rows, self._room = engine, buffers, rows, room
        self._binding: Binding | None = None
        """None while the buffers are changing."""

    def reserve(self, columns: int) -> None:
        """Make room for a run that ends at `columns`. A ring stops growing before it first wraps.

        Buffers are replaced one at a time, which keeps the peak memory low. If that is interrupted,
        the next call brings them to one size again before anything runs.
        """
        engine, interface, room = self._engine, self._engine.interface, self._room
        bound = self._binding is not None and not self._binding.inherited
        if (columns <= room and bound) or not interface.fixed_size_caches:
            return
        self._binding = None  # it holds only addresses, which are about to be freed
        if columns > room:
            # With room to spare, the steps after a prompt do not start by copying its whole cache.
            room = math.ceil(1.25 * columns / _SLOT_STEP) * _SLOT_STEP
        for cache in interface.caches:
            slots = min(room, (cache.ring_window or room) + interface.spare_slots)
            for name in cache.names:
                if self._buffers[name].shape[2] != slots:
                    self._buffers[name] = self._buffers[name].resized(slots)
        self._room = room
        if engine.updates_in_place:
            with reporting(engine.folder):
                self._binding = Binding(engine.inference, interface.caches, self._buffers)

    def keep_rows(self, rows: list[int]) -> None:
        """Drop the other rows. A batch is of no further use if this is interrupted."""
        self._binding, self.rows = None, len(rows)
        for name, buffer in self._buffers.items():
            self._buffers[name] = buffer.rows(rows)

    def copy_of_row(self, row: int) -> "PaddedBatch":
        buffers = {name: buffer.rows([row]) for name, buffer in self._buffers.items()}
        return PaddedBatch(self._engine, buffers, 1, self._room)

    def run(self, inputs: dict[str, NDArray[np.int64]], past: int) -> NDArray[np.float32]:
        """Add a chunk after `past` columns, and return logits that are valid until the next run."""
        interface = self._engine.interface
        with reporting(self._engine.folder):
            if self._binding:
                return self._binding.run(inputs)
            # A growing cache has to be exactly as long as the past, even after a rewind.
            end = None if interface.fixed_size_caches else past
            pasts = {name: buffer.array[:, :, :end] for name, buffer in self._buffers.items()}
            names = [present for cache in interface.caches for present in cache.names.values()]
            logits: NDArray[np.float32]
            logits, *presents = self._engine.inference.run(["logits", *names], inputs | pasts)
        self._buffers = dict(zip(self._buffers, map(HostBuffer, presents), strict=True))
        return logits
