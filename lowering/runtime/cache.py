"""The keys and values of one batch, and the run of the graph that adds to them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lowering.runtime.engine import Engine, reporting
from lowering.targets import SPARE_SLOTS

_SLOT_STEP = 256


class Cache:
    def __init__(self, engine: Engine, batch: int) -> None:
        self._engine = engine
        spec = engine.manifest.spec
        types = {declared.name: declared.type for declared in engine.inference.get_inputs()}
        dtype = np.float16 if types["past_key_values.0.key"] == "tensor(float16)" else np.float32
        empty = np.zeros((batch, spec.key_value_head_count, 0, spec.width_per_head), dtype)
        self._ring_slots = {
            f"{index}.{half}": window + SPARE_SLOTS if window and engine.has_rings else None
            for index, window in enumerate(spec.windows())
            for half in ("key", "value")
        }
        self._arrays: dict[str, NDArray[Any]] = dict.fromkeys(self._ring_slots, empty)
        self._room = 0
        self._binding = engine.inference.io_binding()
        self._binding.bind_output("logits")  # first, as outputs come back in the order of binding

    def reserve(self, columns: int) -> None:
        """Memory follows the context in use. A ring stops growing before it first wraps."""
        if columns <= self._room or not self._engine.target.in_place_cache:
            return
        # With room to spare, the steps after a prompt do not start by copying its whole cache.
        room = math.ceil(1.25 * columns / _SLOT_STEP) * _SLOT_STEP
        for name, old in self._arrays.items():
            batch, heads, slots, head_width = old.shape
            if (wanted := min(room, self._ring_slots[name] or room)) > slots:
                new = np.zeros((batch, heads, wanted, head_width), old.dtype)
                new[:, :, :slots] = old
                self._bind(name, new)
        self._room = room

    def keep_rows(self, rows: list[int]) -> None:
        for name, array in self._arrays.items():
            self._bind(name, array[rows])

    def run(
        self, inputs: dict[str, NDArray[np.int64]], past: int, scored: int
    ) -> NDArray[np.float32]:
        """Add a chunk after `past` columns, and return the logits of its last `scored` tokens."""
        with reporting(self._engine.folder):
            if self._engine.kernels or self._engine.target.stock_ops:
                return self._run_in_place(inputs)
            return self._run_on_copies(inputs, past, scored)

    def _bind(self, name: str, array: NDArray[Any]) -> None:
        self._arrays[name] = array
        self._binding.bind_input(f"past_key_values.{name}", *_memory(array))
        self._binding.bind_output(f"present.{name}", *_memory(array))

    def _run_in_place(self, inputs: dict[str, NDArray[np.int64]]) -> NDArray[np.float32]:
        for name, array in inputs.items():
            self._binding.bind_input(name, *_memory(array))
        self._binding.bind_output("logits")  # anew, or it would keep the last run's shape
        self._engine.inference.run_with_iobinding(self._binding)
        return np.array(self._binding.get_outputs_as_ortvaluevector()[0].numpy())

    def _run_on_copies(
        self, inputs: dict[str, NDArray[np.int64]], past: int, scored: int
    ) -> NDArray[np.float32]:
        # A growing cache has to be exactly as long as the past, even after a rewind.
        end = None if self._engine.target.in_place_cache else past
        pasts = {f"past_key_values.{name}": a[:, :, :end] for name, a in self._arrays.items()}
        outputs = ["logits", *(f"present.{name}" for name in self._arrays)]
        logits: NDArray[np.float32]
        logits, *presents = self._engine.inference.run(outputs, inputs | pasts)
        self._arrays = dict(zip(self._arrays, presents, strict=True))
        return logits[:, logits.shape[1] - scored :]


def _memory(array: NDArray[Any]) -> tuple[Any, ...]:
    """A contiguous array, as a binding takes it. The caller keeps the array alive."""
    return "cpu", 0, array.dtype, array.shape, array.ctypes.data
