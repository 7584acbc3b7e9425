"""How much each column of each matrix matters, found without data.

A trained model has a few channels that are hundreds of times larger than the rest, whatever the
text. So a short run of the graph on seeded random tokens finds them about as well as real text.
Matrices stream through that run a few rows at a time, and every other node runs by its definition.
"""

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.graph.editing import nodes_of, weight_of
from lowering.ops.catalog import embed_bodies, one_node_model
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.quantizer.groups import Floats
from lowering.weights.lazy import FLOAT32

_TOKEN_COUNT = 32
_FLOOR = 0.3  # of the median channel: one that is quiet on these tokens may not be on others
_CEILING = 1e6  # past this, float32 sums would lose the rest of the channel's group


class Importance:
    """The graph runs only as far as the matrices asked for so far. Threads may share this."""

    def __init__(self, graph: ir.Graph) -> None:
        self._run = _product_inputs(graph.clone())  # later passes edit the graph
        self._products = Counter(map(_matrix_name, nodes_of(graph, LINEAR)))
        self._energies: dict[str, list[Floats]] = {}
        self._refusal: LoweringError | None = None
        self._lock = threading.Lock()

    def of(self, matrix: str, width: int) -> Floats:
        """The mean square of each channel that the matrix multiplies, relative to the median."""
        energies = self._energies.setdefault(matrix, [])
        # The lock is taken for a step at a time, so that a thread whose matrix is done can leave.
        while len(energies) < self._products[matrix]:
            with self._lock:
                if len(energies) < self._products[matrix]:
                    self._advance()
        # A table that is only looked up has no product, and its columns matter alike.
        return np.mean(energies, axis=0) + _FLOOR if energies else np.ones(width, FLOAT32)

    def _advance(self) -> None:
        """A weight that its reader refuses ends the run, and every thread gets that refusal."""
        if self._refusal:
            raise self._refusal
        with np.errstate(all="ignore"):
            try:
                matrix, x = next(self._run)
            except LoweringError as refusal:
                self._refusal = refusal
                raise
            energy = np.square(x, dtype=np.float64).sum(axis=(0, 1))
            relative = np.nan_to_num(energy / np.median(energy), nan=1).clip(0, _CEILING)
        self._energies.setdefault(matrix, []).append(relative.astype(FLOAT32))


def _matrix_name(product: ir.Node) -> str:
    assert product.inputs[1] is not None
    return str(product.inputs[1].name)


def _product_inputs(graph: ir.Graph) -> Iterator[tuple[str, NDArray[Any]]]:
    """Run the graph, giving each product's matrix and input before computing it."""
    (embedding,) = nodes_of(graph, EMBEDDING)
    feeds = _feeds(weight_of(embedding.inputs[1]).shape[0])
    live: dict[ir.Value, NDArray[Any]] = {value: feeds[str(value.name)] for value in graph.inputs}
    readers = Counter(value for node in graph for value in node.inputs)
    sessions: dict[str, onnxruntime.InferenceSession] = {}

    def read(value: ir.Value | None) -> NDArray[Any]:
        assert value is not None
        if value.const_value is not None:
            return value.const_value.numpy()
        readers[value] -= 1
        return live[value] if readers[value] else live.pop(value)

    for node in graph:
        if node is embedding:
            table, ids = weight_of(node.inputs[1]), read(node.inputs[0])[0]
            results = [np.stack([table.rows(i, i + 1) for i in ids], axis=1).astype(FLOAT32)]
        elif node.op_type == LINEAR.name:
            x = read(node.inputs[0])
            yield _matrix_name(node), x
            parts = [rows @ x[0].T for rows in weight_of(node.inputs[1]).widened().pieces()]
            results = [np.concatenate(parts).T[None]]
        else:
            inputs = list(map(read, node.inputs))
            kind = str((node.op_type, [*node.attributes.values()], [x.dtype for x in inputs]))
            if kind not in sessions:
                sessions[kind] = _session(node, inputs)
            results = sessions[kind].run(None, {f"in{i}": x for i, x in enumerate(inputs)})
        live.update(zip(node.outputs, results, strict=True))


def _feeds(vocabulary_size: int) -> dict[str, NDArray[np.int64]]:
    # Tokenizers number frequent tokens first, so these ids follow Zipf's law as text does.
    ids = vocabulary_size ** np.random.default_rng(0).random((1, _TOKEN_COUNT)) - 1
    return {
        "input_ids": ids.astype(np.int64),
        "attention_mask": np.ones((1, _TOKEN_COUNT), np.int64),
        "position_ids": np.arange(_TOKEN_COUNT, dtype=np.int64)[None],
    }


def _session(like: ir.Node, arrays: list[NDArray[Any]]) -> onnxruntime.InferenceSession:
    output_types = [value.dtype for value in like.outputs]
    model = one_node_model(like.domain, like.op_type, arrays, like.attributes, output_types)
    embed_bodies(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    serialized = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
