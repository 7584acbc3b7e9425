"""An export's weights, decoded from its files a few rows at a time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from lowering.errors import LoweringError
from lowering.ops.cpu.panels import PANEL_WIDTH, panel_count
from lowering.storage.manifest import MODEL_FILE, WEIGHTS_FILE
from lowering.tools.verify.mixing import mixed
from lowering.tools.verify.rounding import Floats
from lowering.tools.verify.unpacking import (
    from_nibbles,
    from_panels,
    from_quantized_panels,
    from_rotated_panels,
)
from lowering.weights.layouts import Layout
from lowering.weights.lazy import FLOAT32, Weight

_QUERY_PLACE = 2  # among a fused node's inputs, after x and the norm's scale


@dataclass(frozen=True)
class Outliers:
    """The channels that a product takes apart from its matrix, and their columns."""

    channels: NDArray[np.int64]
    columns: Weight


@dataclass(frozen=True)
class Rotated:
    """The parts of a matrix that is `mixed(levels) * balance`."""

    levels: Weight
    """Each times its span's scale."""
    balance: Floats


@dataclass(frozen=True)
class Stored:
    weight: Weight
    code_bits: int | None = None
    """None for floats."""
    span: int = 1
    """How many neighbours along a row have codes that depend on one scale."""
    outliers: Outliers | None = None
    rotated: Rotated | None = None

    def multiplied(self) -> Weight:
        """The matrix that products use. An embedding looks up `weight` itself."""
        if (outliers := self.outliers) is None:
            return self.weight

        def rows(start: int, stop: int) -> NDArray[Any]:
            values = self.weight.rows(start, stop).astype(FLOAT32)
            values[:, outliers.channels] = outliers.columns.rows(start, stop)
            return values

        return Weight(self.weight.shape, FLOAT32, rows)


def stored_weights(
    folder: Path, graph: ir.Graph, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Stored]:
    """Those of the named weights that the export has, each in the shape that it has there."""
    raw = {name: _raw(folder, value) for name, value in graph.initializers.items()}

    def decoded(name: str) -> Stored:
        readers = [
            use for use in graph.initializers[name].uses() if "row_count" in use.node.attributes
        ]
        if f"{name}.scales" in raw:
            parts = raw[name], raw[f"{name}.scales"], raw.get(f"{name}.offsets")
            return _nibbles(*parts, width=shapes[name][1])
        if readers and len(raw[name].shape) == 3:
            return _panels(raw, *readers[0])
        return Stored(raw[name])

    found = {name: decoded(name) for name in shapes if name in raw}
    for name, held in found.items():
        if listed := raw.get(f"{name}.outliers.channels"):
            # A damaged number names some other channel, whose column then fails its check.
            channels = listed.whole() % held.weight.shape[1]
            outliers = Outliers(channels, decoded(f"{name}.outliers").weight)
            found[name] = replace(held, outliers=outliers)
    return found


def _raw(folder: Path, value: ir.Value) -> Weight:
    tensor = value.const_value
    assert tensor is not None
    shape, dtype = tuple(tensor.shape.numpy()), tensor.dtype.numpy()
    if not isinstance(tensor, ir.ExternalTensor):
        return Weight(shape, dtype, lambda start, stop: tensor.numpy()[start:stop])
    if tensor.location != WEIGHTS_FILE:
        raise LoweringError(f"{folder / MODEL_FILE}: {value.name} is not kept in {WEIGHTS_FILE}")
    row_bytes, offset = math.prod(shape[1:]) * dtype.itemsize, tensor.offset or 0

    def rows(start: int, stop: int) -> NDArray[Any]:
        # Read and not mapped, since mapped pages would stay resident.
        count, skipped = (stop - start) * row_bytes, offset + start * row_bytes
        content = np.fromfile(folder / WEIGHTS_FILE, np.uint8, count, offset=skipped)
        return content.view(dtype).reshape(-1, *shape[1:])

    return Weight(shape, dtype, rows)


def _panels(raw: Mapping[str, Weight], reader: ir.Node, place: int) -> Stored:
    """Decode the input at `place` of a node that reads panels."""
    inputs = [str(value and value.name) for value in reader.inputs]
    panels, attributes = raw[inputs[place]], {key: a.value for key, a in reader.attributes.items()}

    def reading(unpack: Callable[[Any], NDArray[Any]]) -> Callable[[int, int], NDArray[Any]]:
        def rows(start: int, stop: int) -> NDArray[Any]:
            first, skip = divmod(start, PANEL_WIDTH)
            return unpack(panels.rows(first, panel_count(stop)))[skip : skip + stop - start]

        return rows

    row_count, depth = attributes["row_count"], panels.shape[1]
    if place > _QUERY_PLACE:
        row_count = attributes.get("key_rows", row_count)
    if "bits" not in attributes:
        return Stored(Weight((row_count, depth), panels.dtype, reading(from_panels)))
    if reader.op_type.startswith("Rotated"):
        bits, span = attributes["bits"], attributes["span"]
        scaled = reading(lambda packed: from_rotated_panels(packed, bits))
        levels = Weight((row_count, depth * span), FLOAT32, scaled)
        balance = raw[inputs[-1]].whole()
        weight = levels.mapped(lambda rows: mixed(rows, span) * balance, FLOAT32)
        return Stored(weight, bits, span, rotated=Rotated(levels, balance))
    layout = Layout(attributes["bits"], attributes["span"], bool(attributes["offsets"]))
    rows = reading(lambda packed: from_quantized_panels(packed, layout))
    return Stored(Weight((row_count, depth * layout.span), FLOAT32, rows), layout.bits, layout.span)


def _nibbles(codes: Weight, scales: Weight, offsets: Weight | None, width: int) -> Stored:
    row_count, groups, group_bytes = codes.shape
    bits = 8 if groups * group_bytes >= width else 4
    group = group_bytes * 8 // bits

    def rows(start: int, stop: int) -> NDArray[np.float32]:
        added = offsets.rows(start, stop) if offsets else None
        return from_nibbles(codes.rows(start, stop), scales.rows(start, stop), added, bits)

    return Stored(Weight((row_count, groups * group), FLOAT32, rows), bits, group)
