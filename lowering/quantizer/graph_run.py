"""Run a builder's graph on some tokens, to see what each matrix multiplies.

Matrices stream through the run a few rows at a time, and every other node runs by its definition.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
import onnxruntime
from numpy.typing import NDArray

from lowering.graph.editing import weight_of
from lowering.ops.catalog import embed_bodies, one_node_model
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.quantizer.groups import Floats
from lowering.weights.lazy import FLOAT32, Weight

Map = Callable[[Callable[[int], Any], Iterable[int]], Iterable[Any]]

_PIECE_ELEMENTS = 1 << 18


class Product(NamedTuple):
    matrix: str
    x: Floats
    """Its input: [tokens, width], for all the texts."""
    columns: Floats
    """The sum of squares of each of the matrix's columns."""


def matrix_name(product: ir.Node) -> str:
    assert product.inputs[1] is not None
    return str(product.inputs[1].name)


def products(graph: ir.Graph, texts: NDArray[np.int64], each: Map = map) -> Iterator[Product]:
    """Run the graph on ids of [texts, tokens], and give each product as it is computed.

    `each` may share the work among threads. The logits are never computed.
    """
    feeds = {
        "input_ids": texts,
        "attention_mask": np.ones_like(texts),
        "position_ids": np.ones_like(texts).cumsum(axis=1) - 1,
    }
    live: dict[ir.Value, NDArray[Any]] = {x: feeds[x.name] for x in graph.inputs if x.name in feeds}
    readers = Counter(value for node in graph for value in node.inputs)
    needed = _leading_to_products(graph)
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
            sessions[kind] = _session(node, inputs)

        def run(text: int) -> Any:
            own = [x if c else x[text : text + 1] for x, c in zip(inputs, constant, strict=True)]
            return sessions[kind].run(None, {f"in{i}": x for i, x in enumerate(own)})

        return [np.concatenate(parts) for parts in zip(*each(run, range(len(texts))), strict=True)]

    for node in graph:
        if node.op_type == EMBEDDING.name:
            results = [_embedded(read(node.inputs[0]), weight_of(node.inputs[1]))]
        elif node.op_type == LINEAR.name:
            x = read(node.inputs[0]).reshape(texts.size, -1)
            y, columns = _product(x if node in needed else x[:0], weight_of(node.inputs[1]), each)
            yield Product(matrix_name(node), x, columns)
            results = [y.reshape(-1, texts.shape[1], y.shape[1])]
        else:
            results = by_definition(node) if node in needed else []
        live.update(zip(node.outputs, results, strict=False))


def column_energies(matrix: Weight) -> Floats:
    return _product(np.zeros((0, matrix.shape[1]), FLOAT32), matrix, map)[1]


def _leading_to_products(graph: ir.Graph) -> set[ir.Node]:
    needed = set[ir.Node]()
    for node in reversed(graph):
        if node in needed or node.op_type == LINEAR.name:
            needed.update(node.predecessors())
    return needed


def _embedded(ids: NDArray[np.int64], table: Weight) -> Floats:
    distinct, places = np.unique(ids, return_inverse=True)
    rows = np.concatenate([table.rows(i, i + 1) for i in distinct.tolist()])
    return rows.astype(FLOAT32)[places]


def _product(x: Floats, matrix: Weight, each: Map) -> tuple[Floats, Floats]:
    count, width = matrix.shape
    y = np.empty((len(x), count), FLOAT32)
    # With few tokens a piece stays in cache. With many, it must be worth reading them all for.
    step = max(_PIECE_ELEMENTS // width, min(len(x), 512), 1)

    @np.errstate(all="ignore")
    def piece(start: int) -> Any:
        rows = matrix.widened().rows(start, min(start + step, count))
        np.matmul(x, rows.T, out=y[:, start : start + step])
        return np.einsum("rc,rc->c", rows, rows)

    return y, sum(each(piece, range(0, count, step)), np.zeros(width, FLOAT32))


def _session(like: ir.Node, arrays: list[NDArray[Any]]) -> onnxruntime.InferenceSession:
    output_types = [value.dtype for value in like.outputs]
    model = one_node_model(like.domain, like.op_type, arrays, like.attributes, output_types)
    embed_bodies(model)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    serialized = ir.to_proto(model).SerializeToString()
    return onnxruntime.InferenceSession(serialized, options, ["CPUExecutionProvider"])
