"""A GGUF's tensors, by their names, with query and key rows in the Spec's order."""

import math
import warnings
from collections.abc import Collection, Mapping
from functools import partial

from rich.filesize import decimal

from lowering.errors import refuse
from lowering.model.spec import BaseSpec
from lowering.readers.family import Gguf, gguf_families
from lowering.readers.gguf.header import Header, StoredTensor
from lowering.readers.gguf.multimodal import OTHER_TENSORS
from lowering.readers.gguf.rope import DIVISORS
from lowering.readers.gguf.weights import is_dequantized, is_readable, lazy_weight, scaled
from lowering.readers.rotary_rows import split_rotary_pairs
from lowering.readers.source import Tensors
from lowering.weights.lazy import FLOAT32, Weight

# They are for runtimes that round activations or the cache to 4 or 8 bits, which we do not.
_ROUNDING_SCALES = (".input_scale", ".k_scale", ".v_scale")


def is_rotated(name: str) -> bool:
    return ".attn_q." in name or ".attn_k." in name


def read_tensors(header: Header, spec: BaseSpec) -> Tensors:
    family = gguf_families()[spec.architecture]
    tensors = {name: one for name, one in header.tensors.items() if _is_weight(family, spec, name)}
    faults = (
        f"tensor {name} of shape {list(tensor.shape)} is not supported as {tensor.kind.name}"
        for name, tensor in tensors.items()
        if not is_readable(tensor)
    )
    refuse(header.origin, faults)
    scales = {name: tensors.pop(scale) for name, scale in _scale_names(tensors).items()}
    widened = [one for name, one in tensors.items() if is_dequantized(one) or name in scales]
    _warn_of_growth(header.origin, [one for one in widened if one.kind.name != "F32"])

    def weight(name: str) -> Weight:
        if family.paired_rows and is_rotated(name):
            arrange = partial(split_rotary_pairs, head_width=spec.width_per_head)
            return lazy_weight(tensors[name], arrange)
        return lazy_weight(tensors[name])

    weights = {name: weight(name) for name in tensors}
    weights |= {name: scaled(weights[name], lazy_weight(scale)) for name, scale in scales.items()}
    return Tensors(header.origin, weights, family.tensors.stored_name)


def _scale_names(tensors: Mapping[str, StoredTensor]) -> dict[str, str]:
    """Find the matrices that have one number beside them to multiply by, as NVFP4's do."""
    return {
        name: scale
        for name, tensor in tensors.items()
        if len(tensor.shape) == 2 and name.endswith(".weight") and name != "token_embd.weight"
        if (scale := name.removesuffix("weight") + "scale") in tensors
        if tensors[scale].shape == (1,)
    }


def _is_weight(family: Gguf, spec: BaseSpec, name: str) -> bool:
    """Tell a weight from the divisors, which are in the spec already, and from unused tensors."""
    if family.multimodal and name.startswith(OTHER_TENSORS):
        return False
    return not (name == DIVISORS or name.endswith(_ROUNDING_SCALES) or family.is_unused(spec, name))


def _warn_of_growth(origin: str, tensors: Collection[StoredTensor]) -> None:
    if not tensors:
        return
    kinds = " and ".join(sorted({tensor.kind.name for tensor in tensors}))
    before = sum(tensor.nbytes for tensor in tensors)
    after = sum(math.prod(tensor.shape) for tensor in tensors) * FLOAT32.itemsize
    warnings.warn(
        f"{origin}: its {kinds} tensors are dequantized, and grow from {decimal(before)} to "
        f"{decimal(after)} as float32; a Q4_K_M file or the precision int8 gives a smaller export",
        stacklevel=1,
    )
