"""How much each column of each matrix matters, found without data.

A trained model has a few channels that are hundreds of times larger than the rest, whatever the
text. So a short run of the graph on seeded random tokens finds them about as well as real text.
"""

import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.graph.editing import nodes_of, weight_of
from lowering.ops.model.linear import EMBEDDING, LINEAR
from lowering.quantizer.balance import balance_of, channel_energies
from lowering.quantizer.graph_run import column_energies, matrix_name, products
from lowering.quantizer.groups import Floats
from lowering.weights.lazy import FLOAT32, Weight

_TOKEN_COUNT = 32
_FLOOR = 0.3  # of the median channel: one that is quiet on these tokens may not be on others
_CEILING = 1e6  # past this, float32 sums would lose the rest of the channel's group


def column_importance(energies: NDArray[Any]) -> Floats:
    """Give each column's weight in the squared error, from the mean square of its input."""
    relative = np.nan_to_num(energies / np.median(energies), nan=1).clip(0, _CEILING)
    importance: Floats = relative.astype(FLOAT32) + _FLOOR
    return importance


class _Seen(NamedTuple):
    """The mean squares that one product showed."""

    channels: Floats
    """Of its input's channels, relative to the median one."""
    evened: Floats
    """The same, with every token counted alike."""
    columns: Floats


class Importance:
    """Runs the graph only as far as the matrices that are asked for. Threads may share it."""

    def __init__(self, graph: ir.Graph) -> None:
        embedding, *_ = nodes_of(graph, EMBEDDING)
        vocabulary_size = weight_of(embedding.inputs[1]).shape[0]
        # Tokenizers number frequent tokens first, so these ids follow Zipf's law as text does.
        ids = vocabulary_size ** np.random.default_rng(0).random((1, _TOKEN_COUNT)) - 1
        self._run = products(graph.clone(), ids.astype(np.int64))  # later passes edit the graph
        self._products = Counter(map(matrix_name, nodes_of(graph, LINEAR)))
        self._seen: dict[str, list[_Seen]] = {}
        self._refusal: LoweringError | None = None
        self._lock = threading.Lock()

    def of(self, matrix: str, width: int) -> Floats:
        """Give the mean square of each channel that a matrix multiplies, over the median's."""
        energies = [seen.channels for seen in self._products_of(matrix)]
        # A table that is only looked up has no product, and its columns matter alike.
        return np.mean(energies, axis=0) if energies else np.ones(width, FLOAT32)

    def balance(self, matrices: Mapping[str, Weight]) -> Floats:
        """Give the balance of the matrices that multiply one input."""
        if seen := [one for matrix in matrices for one in self._products_of(matrix)]:
            channels = np.mean([one.evened for one in seen], axis=0)
            return balance_of(channels, [one.columns for one in seen])
        (table,) = map(column_energies, matrices.values())
        return balance_of(None, [table])

    def _products_of(self, matrix: str) -> list[_Seen]:
        seen = self._seen.setdefault(matrix, [])
        # The lock is taken for a step at a time, so that a thread whose matrix is done can leave.
        while len(seen) < self._products[matrix]:
            with self._lock:
                if len(seen) < self._products[matrix]:
                    self._advance()
        return seen

    def _advance(self) -> None:
        """Run up to the next product. A weight that its reader refuses ends the run for all."""
        if self._refusal:
            raise self._refusal
        with np.errstate(all="ignore"):
            try:
                matrix, x, columns = next(self._run)
            except LoweringError as refusal:
                self._refusal = refusal
                raise
            energies = np.square(x, dtype=np.float64).sum(axis=0)
            seen = _Seen(column_importance(energies), channel_energies(x), columns)
        self._seen.setdefault(matrix, []).append(seen)
