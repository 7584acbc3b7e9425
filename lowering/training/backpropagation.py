"""The training graph in onnxruntime, which reads the weights and writes the gradients in place."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from lowering.passes.differentiate import gradient_name
from lowering.runtime.engine import reporting
from lowering.training.parameters import Parameters

_SILENT = 4


class Backpropagation:
    def __init__(self, model: ir.Model, parameters: Parameters, threads: int) -> None:
        with reporting("training"):
            self._inference = onnxruntime.InferenceSession(
                ir.to_proto(model).SerializeToString(),
                _options(threads),
                ["CPUExecutionProvider"],
                enable_fallback=False,
            )
        self._parameters = parameters  # the binding holds only their addresses
        self._loss = np.zeros((), np.float32)
        outputs = {gradient_name(name): out for name, out in parameters.gradients.items()}
        outputs["loss"] = self._loss
        self._binding = self._inference.io_binding()
        for name, weight in parameters.weights.items():
            self._binding.bind_cpu_input(name, weight)
        for name, out in outputs.items():
            self._binding.bind_output(name, "cpu", 0, out.dtype, out.shape, out.ctypes.data)

    def run(self, batch: Mapping[str, NDArray[np.int64]]) -> float:
        """Overwrite the gradients, and return the loss."""
        for name, values in batch.items():
            self._binding.bind_cpu_input(name, values)
        with reporting("training"):
            self._inference.run_with_iobinding(self._binding)
        return float(self._loss)


def _options(threads: int) -> onnxruntime.SessionOptions:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _SILENT
    # The graph's own order frees each block's activations as soon as its gradients are done.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    # A pattern is one more allocation of every activation, for each shape of batch.
    options.enable_mem_pattern = False
    # Adam needs the cores next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
