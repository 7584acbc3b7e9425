"""A quantized checkpoint's tensors, under the names that they would have if it were not."""

import math
import re
import warnings
from collections.abc import Callable, Mapping

from rich.filesize import decimal

from lowering.errors import refuse
from lowering.readers.quantized.coded import Coded
from lowering.readers.quantized.module import Module
from lowering.readers.quantized.scheme import Scheme
from lowering.readers.quantized.streaming import OpenMatrices, lazy_weight
from lowering.readers.safetensors_header import FLOAT_TYPES, type_name
from lowering.weights.lazy import Weight
from lowering.weights.roles import Parameter, Role

# They are for runtimes that round activations or the cache by a fixed scale, which we do not.
_ROUNDING_TERM = re.compile(
    r"\.((input|output|activation|q|k|v|kv|prob)_(scale|zero_point)|input_scale_ub)$"
)


def decoded_weights(
    origin: str,
    scheme: Scheme,
    stored: Mapping[str, Weight],
    parameter: Callable[[str], Parameter | None],
) -> dict[str, Weight]:
    """Make one weight of each quantized module's tensors.

    `parameter` says what the model expects under a stored name, if anything.
    """
    untaken = {
        name: weight
        for name, weight in stored.items()
        if parameter(name) or not _ROUNDING_TERM.search(name)
    }
    matrices: dict[str, Coded] = {}
    for name in dict.fromkeys(name.rpartition(".")[0] for name in stored):
        expected = parameter(f"{name}.weight")
        if not (expected and expected.role.is_matrix):
            continue
        rows, width = expected.shape
        module = Module(origin, name, (rows, width), expected.role is Role.EMBEDDING, untaken)
        if coded := scheme.coded(module):
            if module.has("weight"):
                module.refuse("weight", "is stored beside its own codes")
            if module.has("bias") and not parameter(f"{name}.bias"):
                _drop_bias(module)
            matrices[f"{name}.weight"] = coded

    faults = (
        f"tensor {name} has type {type_name(weight.dtype)}, and is not part of a matrix "
        f"that {scheme.quant_method} quantizes"
        for name, weight in untaken.items()
        if type_name(weight.dtype) not in FLOAT_TYPES
    )
    refuse(origin, faults)
    held = OpenMatrices()
    weights = {name: lazy_weight(coded, held) for name, coded in matrices.items()}
    widened = [(matrices[name], one) for name, one in weights.items() if not one.quantization]
    _warn_of_growth(origin, scheme, widened)
    return untaken | weights


def _drop_bias(module: Module) -> None:
    """AutoGPTQ gave every matrix a bias, of zeros where the model has none."""
    bias = module.take("bias", FLOAT_TYPES, module.shape[:1])
    if bias.weight.widened().whole().any():
        bias.refuse("is not zero, and the model that the config describes has no such bias")


def _warn_of_growth(origin: str, scheme: Scheme, widened: list[tuple[Coded, Weight]]) -> None:
    if not widened:
        return
    before = sum(math.prod(coded.shape) * coded.bits // 8 for coded, _ in widened)
    after = sum(weight.nbytes for _, weight in widened)
    types = " and ".join(sorted({weight.dtype.name for _, weight in widened}))
    warnings.warn(
        f"{origin}: {len(widened)} of its {scheme.quant_method} matrices are dequantized, and grow "
        f"from {decimal(before)} to {decimal(after)} as {types}; the precision int8 gives a "
        "smaller export",
        stacklevel=1,
    )
