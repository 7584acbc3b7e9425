"""Running the graph on caches that it updates where they lie."""

import os
from collections import ChainMap
from collections.abc import Iterable, Mapping

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from lowering.runtime.buffers import DeviceBuffer, HostBuffer
from lowering.storage.interface import CacheRecord


class Binding:
    """Runs the graph with each KV cache bound as both past and present, to update it in place.

    It holds only the buffers' addresses, and serves one run at a time in one process.
    """

    def __init__(
        self,
        inference: onnxruntime.InferenceSession,
        caches: Iterable[CacheRecord],
        buffers: Mapping[str, HostBuffer | DeviceBuffer],
    ) -> None:
        self._inference, self._bound, self._process = inference, inference.io_binding(), os.getpid()
        self._bound.bind_output("logits")  # first, as outputs come back in the order of binding
        presents = ChainMap(*(cache.names | cache.code_names for cache in caches))
        for past, buffer in buffers.items():
            self._bound.bind_input(past, *buffer.memory())
            self._bound.bind_output(presents[past], *buffer.memory())

    @property
    def inherited(self) -> bool:
        """Whether it was made before this process was forked, and so cannot be used."""
        return self._process != os.getpid()

    def run(self, inputs: Mapping[str, NDArray[np.int64]]) -> NDArray[np.float32]:
        """Return the logits, which are valid until the next run. The inputs must be contiguous."""
        for name, array in inputs.items():
            self._bound.bind_input(name, *HostBuffer(array).memory())
        self._bound.bind_output("logits")  # anew, or it would keep the last run's shape
        self._inference.run_with_iobinding(self._bound)
        logits: NDArray[np.float32] = self._bound.get_outputs_as_ortvaluevector()[0].numpy()
        return logits
