"""compressed-tensors, as llm-compressor writes it.

Codes and zero points are signed. `weight_packed` holds each code plus 2 ** (bits - 1), in words
along a row, and otherwise `weight` holds one in each byte. `weight_scale` is [out, groups].
"""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, StrictBool, model_validator

from lowering.readers.quantized.coded import Coded, CodeRows, Groups, group_count, in_order
from lowering.readers.quantized.fp8 import ONE_NUMBER, coded_floats
from lowering.readers.quantized.module import Module, Part
from lowering.readers.quantized.packing import unpack, word_count
from lowering.readers.quantized.scheme import GroupSize, Scheme, Settings, Size, check_pattern
from lowering.readers.safetensors_header import FLOAT_TYPES

_Format = Literal["pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "dense"]
_ZERO_POINT = "weight_zero_point"


def _checked_target(target: str) -> str:
    if target.startswith("re:"):
        check_pattern(target.removeprefix("re:"))
    return target


class _Weights(Settings, frozen=True):
    harmless = ("observer", "observer_kwargs", "scale_dtype", "zp_dtype")

    num_bits: Literal[2, 3, 4, 5, 6, 7, 8] = 8
    type: Literal["int", "float"] = "int"
    symmetric: StrictBool = True
    strategy: Literal["tensor", "channel", "group", "block"] | None = None
    group_size: GroupSize | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: Literal["group", "dynamic", "weight", "static", True, False] = False
    dynamic: Literal[False] = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type == "float" and self.num_bits != 8:
            raise ValueError(f"floats of {self.num_bits} bits (NVFP4, MXFP4...) are not supported")
        if self.type == "float" and not self.symmetric:
            raise ValueError("floats with zero points are not supported")
        if self.strategy == "group" and not self.group_size:
            raise ValueError("strategy ('group') needs a group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("strategy ('block') needs a block_structure")
        return self

    @property
    def is_permuted(self) -> bool:
        return self.actorder in ("group", "dynamic", True)

    def block(self, rows: int, width: int) -> tuple[int, int]:
        """Give the rows and columns that share a scale."""
        if self.strategy == "block" and self.block_structure:
            return self.block_structure
        if self.strategy == "channel" or self.group_size == -1:
            return 1, width
        if self.strategy == "tensor" or not self.group_size:
            return rows, width
        return 1, self.group_size


class _Group(Settings, frozen=True):
    harmless = ("input_activations", "output_activations")

    targets: list[Annotated[str, AfterValidator(_checked_target)]]
    weights: _Weights | None = None
    format: _Format | None = None


class _Sparsity(Settings, frozen=True):
    harmless = (
        *("global_sparsity", "sparsity_structure", "registry_requires_subclass"),
        *("targets", "ignore"),
    )

    format: Literal["dense"] = "dense"
    """Such a matrix stores its zeros like any other weights."""


class CompressedTensors(Scheme, frozen=True):
    harmless = ("global_compression_ratio", "ignore", "kv_cache_scheme", "version")

    config_groups: dict[str, _Group] = Field(default={})
    format: Literal[_Format, "mixed-precision"] = "dense"
    quantization_status: Literal["compressed", "frozen"] = "compressed"
    sparsity_config: _Sparsity | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        groups = self.config_groups.values()
        if any(group.weights and (group.format or self.format) == "dense" for group in groups):
            raise ValueError("format ('dense') is not supported: its weights are not rounded yet")
        return self

    def estimated_bits(self) -> float:
        schemes = (group.weights for group in self.config_groups.values() if group.weights)
        sizes = (
            32 if one.type == "float" or one.is_permuted else max(one.num_bits, 4) + 0.5
            for one in schemes
        )
        return max(sizes, default=16)

    def coded(self, module: Module) -> Coded | None:
        if not (module.has("weight_packed") or module.has_codes("weight")):
            return None
        weights = self._weights(module)
        read_groups = _take_groups(module, weights)
        if weights.type == "float":
            return coded_floats(module, read_groups)
        take_codes = _take_packed if module.has("weight_packed") else _take_bytes
        codes = take_codes(module, weights.num_bits)
        return Coded(module.shape, weights.num_bits, read_groups, lambda: codes)

    def _weights(self, module: Module) -> _Weights:
        """Find a module's group: by its name, or else by a pattern, or else by its class."""
        groups = {target: one for one in self.config_groups.values() for target in one.targets}
        patterns = (
            target
            for target in sorted(groups)
            if target.startswith("re:")
            if any(re.match(target.removeprefix("re:"), name) for name in module.spellings)
        )
        targets = *module.spellings, *patterns, "Embedding" if module.is_embedding else "Linear"
        weights = next((groups[target].weights for target in targets if target in groups), None)
        if weights is None:
            part = "weight_packed" if module.has("weight_packed") else "weight"
            module.refuse(part, "is quantized, but none of the config_groups says how")
        return weights


def _take_packed(module: Module, bits: int) -> CodeRows:
    rows, width = module.shape
    if 32 % bits and width % 32:
        # Older releases let no code span two words. At other widths, the shape tells them apart.
        module.refuse("weight_packed", f"has {bits}-bit codes, and needs a multiple of 32 in a row")
    words = module.take("weight_packed", ["I32"], (rows, word_count(width, bits))).weight
    shape = module.take("weight_shape", ["I64", "I32"], (2,))
    if (stated := shape.whole().tolist()) != [rows, width]:
        shape.refuse(f"holds {stated}, expected {[rows, width]}")
    return lambda start, stop: unpack(words.rows(start, stop), bits, width)


def _take_bytes(module: Module, bits: int) -> CodeRows:
    codes = module.take("weight", ["I8"], module.shape)
    return lambda start, stop: _unsigned(codes, codes.weight.rows(start, stop), bits)


def _take_groups(module: Module, weights: _Weights) -> Callable[[], Groups]:
    rows, width = module.shape
    height, size = weights.block(rows, width)
    grid = group_count(rows, height), group_count(width, size)
    shapes = ONE_NUMBER if grid == (1, 1) else (grid,)
    scales = module.take_scales("weight_scale", *shapes)
    read_zeros = _take_zero_points(module, weights, grid, scales.weight.shape)
    has_order = module.has("weight_g_idx") or (weights.is_permuted and grid[1] > 1)
    order = module.take("weight_g_idx", ["I32", "I64"], (width,)) if has_order else None

    def read_groups() -> Groups:
        is_set = order and (order.whole() != -1).any()  # it starts out as -1 throughout
        of_column = order.group_numbers(grid[1]) if order and is_set else in_order(width, size)
        return Groups(scales.scales().reshape(grid), read_zeros(), of_column, height)

    return read_groups


def _take_zero_points(
    module: Module, weights: _Weights, grid: tuple[int, int], shape: tuple[int, ...]
) -> Callable[[], NDArray[np.uint8]]:
    bits = weights.num_bits
    if weights.symmetric:
        if module.has(_ZERO_POINT):  # as older releases wrote
            zeros = module.take(_ZERO_POINT, ["I8", "F8_E4M3", *FLOAT_TYPES], shape)
            if zeros.whole().astype(np.float32).any():
                zeros.refuse("is not zero, but symmetric is true")
        return lambda: np.full(grid, 1 << bits - 1 if weights.type == "int" else 0, np.uint8)
    if module.type_of(_ZERO_POINT) == "I32":  # packed down the columns
        packed = module.take(_ZERO_POINT, ["I32"], (word_count(grid[0], bits), grid[1]))
        return lambda: unpack(packed.whole().T, bits, grid[0]).T
    signed = module.take(_ZERO_POINT, ["I8"], shape)
    return lambda: _unsigned(signed, signed.whole(), bits).reshape(grid)


def _unsigned(part: Part, signed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    codes: NDArray[np.uint8] = signed.view(np.uint8) + np.uint8(1 << bits - 1)
    if int(codes.max()) >> bits:
        part.refuse(f"holds values that do not fit in num_bits ({bits})")
    return codes
