"""The keys and values of one batch, and the run of the graph that adds to them."""

import math
import os
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.buffers import DeviceBuffer, HostBuffer
from lowering.runtime.engine import Engine, reporting

_SLOT_STEP = 256


class Cache:
    def __init__(self, engine: Engine, batch: int) -> None:
        self._engine = engine
        interface = engine.interface
        types = {declared.name: declared.type for declared in engine.inference.get_inputs()}
        zeros = cache((DeviceBuffer if engine.provider == "cuda" else HostBuffer).zeros)
        self._presents: dict[str, str] = {}
        self._ring_slots: dict[str, int | None] = {}
        self._buffers: dict[str, Any] = {}
        """These three are by the name of each cache input."""
        for record in interface.caches:
            self._presents |= (names := record.names)
            for past in names:
                window = record.ring_window
                self._ring_slots[past] = window and window + interface.spare_slots
                self._buffers[past] = zeros(
                    (batch, record.heads, 0, record.head_width), types[past]
                )
        self._room = 0
        self._binding: Any = None
        self._bound_in: int | None = None
        """The process in which the binding was made, or None while the buffers are changing."""

    def reserve(self, columns: int) -> None:
        """Make room for a run that ends at `columns`. A ring stops growing before it first wraps.

        Buffers are replaced one at a time, which keeps the peak memory low. If that is interrupted,
        the next call brings them to one size again before anything runs.
        """
        if columns <= self._room and self._bound_in == os.getpid():
            return
        self._bound_in = None  # the binding holds only addresses, which are about to be freed
        room = self._room
        if columns > room:
            # With room to spare, the steps after a prompt do not start by copying its whole cache.
            room = math.ceil(1.25 * columns / _SLOT_STEP) * _SLOT_STEP
        if self._engine.interface.fixed_size_caches:
            for name, buffer in self._buffers.items():
                if (wanted := min(room, self._ring_slots[name] or room)) != buffer.shape[2]:
                    self._buffers[name] = buffer.resized(wanted)
        self._room = room
        if self._engine.updates_in_place:
            self._bind()
        self._bound_in = os.getpid()

    def keep_rows(self, rows: list[int]) -> None:
        self._bound_in = None
        for name, buffer in self._buffers.items():
            self._buffers[name] = buffer.rows(rows)

    def run(
        self, inputs: dict[str, NDArray[np.int64]], past: int, scored: int
    ) -> NDArray[np.float32]:
        """Add a chunk after `past` columns, and return the logits of its last `scored` tokens."""
        with reporting(self._engine.folder):
            if self._engine.updates_in_place:
                return self._run_in_place(inputs)
            return self._run_on_copies(inputs, past, scored)

    def _bind(self) -> None:
        self._binding = self._engine.inference.io_binding()
        self._binding.bind_output("logits")  # first, as outputs come back in the order of binding
        with reporting(self._engine.folder):
            for name, buffer in self._buffers.items():
                self._binding.bind_input(name, *buffer.memory())
                self._binding.bind_output(self._presents[name], *buffer.memory())

    def _run_in_place(self, inputs: dict[str, NDArray[np.int64]]) -> NDArray[np.float32]:
        for name, array in inputs.items():
            self._binding.bind_input(name, *HostBuffer(array).memory())
        self._binding.bind_output("logits")  # anew, or it would keep the last run's shape
        self._engine.inference.run_with_iobinding(self._binding)
        return np.array(self._binding.get_outputs_as_ortvaluevector()[0].numpy())

    def _run_on_copies(
        self, inputs: dict[str, NDArray[np.int64]], past: int, scored: int
    ) -> NDArray[np.float32]:
        # A growing cache has to be exactly as long as the past, even after a rewind.
        end = None if self._engine.interface.fixed_size_caches else past
        pasts = {n: b.array[:, :, :end] for n, b in self._buffers.items()}
        outputs = ["logits", *self._presents.values()]
        logits: NDArray[np.float32]
        logits, *presents = self._engine.inference.run(outputs, inputs | pasts)
        self._buffers = dict(zip(self._buffers, map(HostBuffer, presents), strict=True))
        return logits[:, logits.shape[1] - scored :]
