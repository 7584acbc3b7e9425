"""The memory that all the caches of one session share, a page at a time.

Each cache input has one buffer of [pages, heads, PAGE_SLOTS, head_width], and a page is the same
index in all of them. The buffers' addresses are reserved once, so growing never moves anything. The
system supplies memory as slots are first written, and takes it back when a page is dropped.

Threads share a pool with no lock, as each change to it is one atomic step on a list or a counter.
"""

import ctypes
import itertools
import math
import mmap
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import onnxruntime

from lowering.machine import address_budget
from lowering.runtime.binding import Binding
from lowering.runtime.buffers import HostBuffer
from lowering.storage.interface import Interface

PAGE_SLOTS = 128  # the block of keys that the kernels read at once
_FEWEST_OPEN_PAGES, _MOST_PAGES = 16, 1 << 16


@dataclass(eq=False)
class Page:
    """A page of KV cache slots. It goes back to its pool when the last cache drops it."""

    number: int
    shared: bool = False
    """Whether a fork may hold it too. It is then never written again."""


def pages_for(slots: int) -> int:
    return math.ceil(slots / PAGE_SLOTS)


class Pool:
    def __init__(self, inference: onnxruntime.InferenceSession, interface: Interface) -> None:
        self._inference, self._caches = inference, interface.caches
        types = {declared.name: declared.type for declared in inference.get_inputs()}
        empty: dict[str, HostBuffer] = {}
        self._unused: dict[str, HostBuffer] = {}
        """The float16 inputs of the caches that are kept as bytes."""
        self._cycles: dict[str, int] = {}
        for cache in self._caches:
            shape = 0, cache.heads, PAGE_SLOTS, cache.head_width
            ring = cache.ring_window and cache.ring_window + interface.spare_slots
            floats = {past: HostBuffer.zeros(shape, types[past]) for past in cache.names}
            no_codes = HostBuffer(np.zeros((*shape[:3], cache.head_width + 1), np.int8))
            pools = dict.fromkeys(cache.code_names, no_codes) or floats
            empty |= pools
            self._unused |= floats if cache.rounded else {}
            self._cycles |= dict.fromkeys(pools, pages_for(ring or interface.maximum_context))
        self.cycles = frozenset(self._cycles.values())
        """How many of a sequence's pages each kind of cache goes through before it wraps."""
        page_bytes = sum(map(_page_bytes, empty.values()))
        self._capacity = min(address_budget() // page_bytes, _MOST_PAGES)
        self._regions = {name: _Region(like, self._capacity) for name, like in empty.items()}
        self._numbers, self._free = itertools.count(), list[int]()
        self._opened = [0]
        """Each number of pages that the regions have been opened to."""
        self._idle: list[tuple[Binding, int]] = []
        """Bindings that no thread is running, each with the number of pages that it covers."""

    def new_page(self) -> Page:
        try:
            page = Page(self._free.pop())
        except IndexError:
            page = Page(next(self._numbers))
        if page.number >= self._capacity:
            raise MemoryError(f"one session's caches hold {self._capacity * PAGE_SLOTS} tokens")
        weakref.finalize(page, self._release, page.number).atexit = False
        if page.number >= max(self._opened):
            count = min(max(2 * page.number, _FEWEST_OPEN_PAGES), self._capacity)
            for region in self._regions.values():
                region.open(count)
            self._opened.append(count)
        return page

    def copy(self, page: Page, place: int) -> Page:
        """Copy the page that stands at this place among a sequence's pages."""
        new = self.new_page()
        for name, region in self._regions.items():
            if place < self._cycles[name]:
                region.pages[new.number] = region.pages[page.number]
        return new

    @contextmanager
    def binding(self) -> Iterator[Binding]:
        """Lend a binding that covers every page which has been handed out."""
        try:
            binding, count = self._idle.pop()
        except IndexError:
            binding, count = None, 0
        if binding is None or binding.inherited or count < max(self._opened):
            count = max(self._opened)
            buffers = {name: HostBuffer(one.pages[:count]) for name, one in self._regions.items()}
            binding = Binding(self._inference, self._caches, buffers | self._unused)
        yield binding
        self._idle.append((binding, count))

    def _release(self, number: int) -> None:
        for region in self._regions.values():
            region.release(number)
        self._free.append(number)


class _Region:
    """One buffer's addresses. The system counts none of them as memory until they are opened."""

    def __init__(self, like: HostBuffer, capacity: int) -> None:
        self._page_bytes = _page_bytes(like)
        size = capacity * self._page_bytes
        self._map = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=0)
        self._address = np.frombuffer(self._map, np.uint8).ctypes.data
        writable = memoryview((ctypes.c_char * size).from_address(self._address))
        self.pages = np.frombuffer(writable, like.array.dtype).reshape(capacity, *like.shape[1:])

    def open(self, count: int) -> None:
        """Let the first `count` pages be read and written."""
        span = ctypes.c_void_p(self._address), ctypes.c_size_t(count * self._page_bytes)
        if ctypes.pythonapi.mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE):
            raise MemoryError("the system has no memory for more caches")

    def release(self, number: int) -> None:
        """Give back a page's memory, less any that it shares with the pages beside it."""
        start = math.ceil(number * self._page_bytes / mmap.PAGESIZE) * mmap.PAGESIZE
        end = (number + 1) * self._page_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        if start < end:
            self._map.madvise(mmap.MADV_DONTNEED, start, end - start)


def _page_bytes(like: HostBuffer) -> int:
    return math.prod(like.shape[1:]) * like.array.itemsize
