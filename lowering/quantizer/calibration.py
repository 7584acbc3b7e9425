"""Quantize matrices with error feedback, from what they multiply on some text.

The graph runs once, a product at a time. A matrix is quantized when its last loop has been seen,
and what must wait goes to a file. So memory depends on the model's widths, and not on its depth.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from lowering.errors import LoweringError
from lowering.graph.editing import nodes_of, weight_of
from lowering.machine import thread_count
from lowering.ops.model.linear import LINEAR
from lowering.quantizer.balance import balance_of
from lowering.quantizer.feedback import Feedback
from lowering.quantizer.graph_run import matrix_name, products
from lowering.quantizer.groups import Floats, inverse
from lowering.quantizer.importance import column_importance
from lowering.quantizer.levels import span_scales
from lowering.quantizer.rounding import Layouts, by_input, rounded_matrices
from lowering.quantizer.rows import quantize
from lowering.weights.layouts import Layout, Quantized
from lowering.weights.lazy import BFLOAT16, FLOAT32, Quantization, Rotation, Weight
from lowering.weights.rotated import LEVELS, RotatedLayout, RotatedRows, rotate

_MOST_COLUMNS = 8448  # feedback stays within a section of this many, which every span divides
_PIECE_ELEMENTS = 1 << 25
_TOKENS_AT_ONCE = 4096
_FIRST_TOKEN_COUNT = 16  # later tokens attend to the first, so they all feel its error
_MOST_RUNNING = 3  # each of these holds a product's input and its moments


@dataclass(frozen=True)
class Calibration:
    """A quantizer for `encode_weights`. The matrices that it gives read files in `folder`."""

    texts: NDArray[np.int64]
    """[texts, tokens]"""
    folder: Path
    progress: Callable[[int, int], None]
    """Is told the products that are done, and their total."""

    def __call__(self, graph: ir.Graph, layouts: Layouts) -> dict[ir.Value, Weight]:
        groups = {str(m.name): group for group in by_input(layouts) for m in group}
        left = Counter(map(matrix_name, nodes_of(graph, LINEAR)))
        tables = {m: layout for m, layout in layouts.items() if m.name not in left}
        total, threads = left.total(), thread_count()
        counts = np.ones(self.texts.size, FLOAT32)
        counts[:: self.texts.shape[1]] = _FIRST_TOKEN_COUNT
        columns: dict[str, Floats] = {}
        moments: dict[str, Future[list[Weight]]] = {}
        quantized, running = rounded_matrices(graph, tables), deque[Future[list[Weight]]]()

        @np.errstate(all="ignore")
        def take(
            name: str, x: Floats, earlier: Future[list[Weight]] | None, last: bool
        ) -> list[Weight]:
            sums = _moments(x, counts, earlier.result() if earlier else [], name)
            if not last:
                return list(map(self._stored, sums))
            energies = [columns[str(matrix.name)] for matrix in groups[name]]
            quantized.update(self._quantize({m: layouts[m] for m in groups[name]}, sums, energies))
            return []

        # The threads are ours, as NumPy's own spin, and crawl on a busy machine.
        with threadpool_limits(1), ThreadPoolExecutor(threads) as pool:
            for name, x, energies in products(graph, self.texts, pool.map):
                self.progress(total - left.total(), total)
                left[name] -= 1
                columns[name] = energies
                # The last of the matrices that share an input stands for them all.
                if name in groups and name == groups[name][-1].name:
                    while len(running) >= min(threads, _MOST_RUNNING):
                        running.popleft().result()
                    moments[name] = pool.submit(take, name, x, moments.get(name), not left[name])
                    running.append(moments[name])
            for work in running:
                work.result()
        self.progress(total, total)
        return quantized

    def _quantize(
        self, layouts: Layouts, moments: list[Floats], columns: list[Floats]
    ) -> Iterator[tuple[ir.Value, Weight]]:
        """Quantize the matrices that multiply one input. They are all rotated, or none is."""
        channels = np.concatenate([section.diagonal() for section in moments])
        factors = balance_of(channels, columns)
        balance = Weight.computed(factors.shape, lambda: factors)
        if isinstance(layout := next(iter(layouts.values())), RotatedLayout):
            for section, part in zip(moments, _sections(len(factors)), strict=True):
                section[:] = rotate(section * factors[part], layout.span).T
                section[:] = rotate(section * factors[part], layout.span)
        feedback = list(map(Feedback.of, moments))
        for matrix, layout in layouts.items():
            weight, name = weight_of(matrix).widened(), str(matrix.name)
            if isinstance(layout, RotatedLayout):
                yield matrix, self._rotated(weight, layout, balance, feedback, name)
            else:
                plain = quantize(weight, layout, lambda: column_importance(channels), name)
                yield matrix, self._grouped(weight, plain, layout, feedback)

    def _rotated(
        self,
        weight: Weight,
        layout: RotatedLayout,
        balance: Weight,
        feedback: list[Feedback],
        name: str,
    ) -> Weight:
        def piece(start: int, stop: int) -> tuple[NDArray[Any], ...]:
            values = rotate(weight.rows(start, stop) / balance.whole(), layout.span)
            scales = span_scales(values, layout, name)
            return _codes(values, scales, LEVELS[layout.bits], feedback), scales.view(np.uint16)

        codes, scales = self._in_pieces(weight, piece)

        def rows(start: int, stop: int) -> RotatedRows:
            return RotatedRows(
                layout, codes.rows(start, stop), scales.rows(start, stop).view(BFLOAT16)
            )

        return Weight.rotated(weight.shape, Rotation(layout, rows, balance))

    def _grouped(
        self, weight: Weight, plain: Weight, layout: Layout, feedback: list[Feedback]
    ) -> Weight:
        """Keep the scales of plain rounding, and choose the codes again."""
        half = 1 << layout.bits - 1

        def piece(start: int, stop: int) -> tuple[NDArray[Any], ...]:
            assert plain.quantization is not None
            scales = plain.quantization.rows(start, stop).scales
            levels = tuple(range(-half, half))
            return _codes(weight.rows(start, stop), scales[..., 0], levels, feedback), scales

        codes, scales = self._in_pieces(weight, piece)

        def rows(start: int, stop: int) -> Quantized:
            return Quantized(layout, codes.rows(start, stop), scales.rows(start, stop))

        return Weight.quantized(weight.shape, Quantization(layout, rows))

    def _in_pieces(
        self, weight: Weight, piece: Callable[[int, int], tuple[NDArray[Any], ...]]
    ) -> list[Weight]:
        count, step = weight.shape[0], max(_PIECE_ELEMENTS // weight.shape[1], 1)
        pieces = (piece(start, min(start + step, count)) for start in range(0, count, step))
        return [self._stored(np.concatenate(parts)) for parts in zip(*pieces, strict=True)]

    def _stored(self, values: NDArray[Any]) -> Weight:
        np.save(path := self.folder / f"{uuid4().hex}.npy", np.ascontiguousarray(values))
        return Weight(
            values.shape,
            values.dtype,
            lambda start, stop: np.array(np.load(path, mmap_mode="r")[start:stop]),
        )


def _sections(width: int) -> list[slice]:
    return [slice(start, start + _MOST_COLUMNS) for start in range(0, width, _MOST_COLUMNS)]


def _moments(x: Floats, counts: Floats, earlier: list[Weight], name: str) -> list[Floats]:
    """Add x' x for each section of the columns to the earlier loops'.

    Each token's x is scaled to one length, and then counted as often as `counts` says.
    """
    parts = _sections(x.shape[1])
    sums = [one.whole() for one in earlier] or [
        np.zeros(2 * x[0, part].shape, FLOAT32) for part in parts
    ]
    for start in range(0, len(x), _TOKENS_AT_ONCE):
        run = slice(start, start + _TOKENS_AT_ONCE)
        factors = np.sqrt(counts[run] * inverse(np.einsum("tc,tc->t", x[run], x[run])))
        tokens = x[run] * factors[:, None]
        for total, part in zip(sums, parts, strict=True):
            total += tokens[:, part].T @ tokens[:, part]
    if not all(np.isfinite(total.diagonal()).all() for total in sums):
        raise LoweringError(f"on the calibration text, the input of {name} is NaN or infinite")
    return sums


def _codes(
    values: Floats, scales: NDArray[Any], levels: tuple[int, ...], feedback: list[Feedback]
) -> NDArray[np.uint8]:
    """Round with feedback. No correction passes one plain step, which `verify` relies on."""
    groups = values.reshape(*scales.shape, -1)
    limits = np.maximum(groups.max(axis=2), -groups.min(axis=2)) * (2 / len(levels))
    codes, size = np.empty(values.shape, np.uint8), groups.shape[2]
    for section, part in zip(feedback, _sections(values.shape[1]), strict=True):
        own = slice(part.start // size, part.stop // size)
        steps = scales[:, own].astype(FLOAT32)
        codes[:, part] = section.codes(values[:, part], steps, limits[:, own], levels)
    return codes
