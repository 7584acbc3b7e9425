"""A stored tensor as a lazy Weight, in its own type where we have that type."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, dequantize, quant_shape_to_byte_shape
from numpy.typing import NDArray

from lowering.readers.gguf.blocks import LAYOUTS, unpack
from lowering.readers.gguf.header import StoredTensor
from lowering.weights.lazy import BFLOAT16, FLOAT16, FLOAT32, Quantization, Weight

PLAIN_TYPES = {
    GGMLQuantizationType.F32: FLOAT32,
    GGMLQuantizationType.F16: FLOAT16,
    GGMLQuantizationType.BF16: BFLOAT16,
}


def is_readable(tensor: StoredTensor) -> bool:
    """Whether we can decode the tensor's type. Only matrices are ever quantized."""
    if tensor.kind in PLAIN_TYPES:
        return True
    try:
        dequantize(np.zeros(GGML_QUANT_SIZES[tensor.kind][1], np.uint8), tensor.kind)
    except NotImplementedError:
        return False
    return len(tensor.shape) == 2


def is_dequantized(tensor: StoredTensor) -> bool:
    return tensor.kind not in PLAIN_TYPES and tensor.kind not in LAYOUTS


def lazy_weight(
    tensor: StoredTensor, arrange: Callable[[Weight], Weight] = lambda stored: stored
) -> Weight:
    """Make a lazy Weight of a GGUF tensor.

    `arrange` moves whole rows as they are stored. No quantization block lies in two rows.
    """
    kind = tensor.kind
    if kind in PLAIN_TYPES:
        return arrange(_stored(tensor, tensor.shape, PLAIN_TYPES[kind]))
    byte_shape = quant_shape_to_byte_shape(tensor.shape, kind)
    packed = arrange(_stored(tensor, byte_shape, np.dtype(np.uint8))).rows
    if is_dequantized(tensor):
        return Weight(tensor.shape, FLOAT32, lambda *extent: dequantize(packed(*extent), kind))
    codes = Quantization(LAYOUTS[kind], lambda *extent: unpack(packed(*extent), kind))
    return Weight.quantized(tensor.shape, codes)


def scaled(weight: Weight, scale: Weight) -> Weight:
    """Multiply a matrix by its one scale, which llama.cpp applies to each product instead."""

    @np.errstate(all="ignore")  # validation refuses what is not finite
    def multiplied(rows: NDArray[Any]) -> NDArray[Any]:
        product: NDArray[Any] = rows * scale.widened().whole()
        return product

    return weight.widened().mapped(multiplied, FLOAT32)


def _stored(tensor: StoredTensor, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Weight:
    return tensor.folder.weight(tensor.file, tensor.offset, shape, dtype)
