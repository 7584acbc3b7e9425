"""Run a builder's graph on some tokens, to see what each matrix multiplies.

Matrices stream through the run a few rows at a time, and every other node runs by its definition.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from lowering.graph.editing import nodes_of, weight_of
from lowering.ops.catalog import embed_bodies, one_node_model
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.quantizer.groups import Floats
from lowering.weights.lazy import FLOAT32, Weight


class Product(NamedTuple):
    matrix: str
    x: Floats
    """Its input: [tokens, width], for all the texts."""
    columns: Floats
    """The sum of squares of each of the matrix's columns."""


def matrix_name(product: ir.Node) -> str:
    assert product.inputs[1] is not None
    return str(product.inputs[1].name)


def products(graph: ir.Graph, texts: NDArray[np.int64], threads: int = 1) -> Iterator[Product]:
    """Run the graph on ids of [texts, tokens], and give each product as it is computed.

    The logits are never computed. Every value of the graph is kept with a first axis for the texts.
    """
    feeds = {
        "input_ids": texts,
        "attention_mask": np.ones_like(texts),
        "position_ids": np.ones_like(texts).cumsum(axis=1) - 1,
    }
    live: dict[ir.Value, NDArray[Any]] = {value: feeds[str(value.name)] for value in graph.inputs}
    readers = Counter(value for node in graph for value in node.inputs)
    last = nodes_of(graph, LINEAR)[-1]
    sessions: dict[str, onnxruntime.InferenceSession] = {}

    def read(value: ir.Value | None) -> NDArray[Any]:
        assert value is not None
        if value.const_value is not None:
            return value.const_value.numpy()
        readers[value] -= 1
        return live[value] if readers[value] else live.pop(value)

    def by_definition(node: ir.Node) -> list[NDArray[Any]]:
        constant = [value not in live for value in node.inputs]
        inputs = list(map(read, node.inputs))
        kind = str((node.op_type, [*node.attributes.values()], [x.dtype for x in inputs]))
        if kind not in sessions:
            sessions[kind] = _session(node, inputs, threads)
        each = []
        for text in range(len(texts)):
            own = [x if fixed else x[[text]] for x, fixed in zip(inputs, constant, strict=True)]
            each.append(sessions[kind].run(None, {f"in{i}": x for i, x in enumerate(own)}))
        return [np.concatenate(parts) for parts in zip(*each, strict=True)]

    for node in graph:
        if node.op_type == EMBEDDING.name:
            results = [_embedded(read(node.inputs[0]), weight_of(node.inputs[1]))]
        elif node.op_type == LINEAR.name:
            x = read(node.inputs[0]).reshape(texts.size, -1)
            y, columns = _product(x[: 0 if node is last else None], weight_of(node.inputs[1]))
            yield Product(matrix_name(node), x, columns)
            if node is last:
                return
            results = [y.reshape(*texts.shape, -1)]
        else:
            results = by_definition(node)
        live.update(zip(node.outputs, results, strict=True))


def column_energies(matrix: Weight) -> Floats:
    return _product(np.zeros((0, matrix.shape[1]), FLOAT32), matrix)[1]


def _embedded(ids: NDArray[np.int64], table: Weight) -> Floats:
    distinct, places = np.unique(ids, return_inverse=True)
    rows = np.concatenate([table.rows(i, i + 1) for i in distinct.tolist()])
    return rows.astype(FLOAT32)[places]


def _product(x: Floats, matrix: Weight) -> tuple[Floats, Floats]:
    y, start = np.empty((len(x), matrix.shape[0]), FLOAT32), 0
    columns = np.zeros(matrix.shape[1], FLOAT32)
    for rows in matrix.widened().pieces():
        y[:, start : start + len(rows)] = (rows @ x.T).T
        columns += np.einsum("rc,rc->c", rows, rows)
        start += len(rows)
    return y, columns


def _session(
    like: ir.Node, arrays: list[NDArray[Any]], threads: int
) -> onnxruntime.InferenceSession:
    output_types = [value.dtype for value in like.outputs]
    model = one_node_model(like.domain, like.op_type, arrays, like.attributes, output_types)
    embed_bodies(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 3
    serialized = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
