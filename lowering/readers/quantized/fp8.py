"""Matrices of 8-bit floats, with a scale for the whole tensor, each row or each block."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from lowering.readers.quantized.coded import Coded, Groups, group_count, in_order
from lowering.readers.quantized.module import Module
from lowering.readers.quantized.scheme import Scheme, Size

ONE_NUMBER = (), (1,), (1, 1)
"""The shapes that a whole tensor's scale is stored in."""


class Fp8(Scheme, frozen=True):
    harmless = (
        *("activation_scale_ub", "activation_scheme", "kv_cache_scheme", "dequantize"),
        *("ignored_layers", "modules_to_convert", "modules_to_not_convert"),
    )

    weight_block_size: tuple[Size, Size] = (128, 128)
    fmt: Literal["e4m3", "e5m2"] = "e4m3"
    scale_fmt: Literal["float", "ue8m0"] = "float"
    expert_dtype: Literal["fp8"] = "fp8"

    def estimated_bits(self) -> float:
        return 16 if self.scale_fmt == "ue8m0" else 32

    def coded(self, module: Module) -> Coded | None:
        if not module.has_codes("weight"):
            return None
        rows, width = module.shape
        height, size = self.weight_block_size
        blocks = {
            (group_count(rows, height), group_count(width, size)): (height, size),
            (rows, 1): (1, width),
            **dict.fromkeys(ONE_NUMBER, module.shape),
        }
        # Both multiply: `weight_scale_inv` is the inverse of what the weights were multiplied by.
        name = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"
        scales = module.take_scales(name, *blocks)
        height, size = blocks[scales.weight.shape]

        def read_groups() -> Groups:
            grid = scales.scales().reshape(group_count(rows, height), -1)
            return Groups(grid, np.zeros(grid.shape, np.uint8), in_order(width, size), height)

        return coded_floats(module, read_groups)


def coded_floats(module: Module, read_groups: Callable[[], Groups]) -> Coded:
    codes = module.take("weight", ["F8_E4M3", "F8_E5M2"], module.shape).weight
    as_bytes = codes.mapped(lambda rows: rows.view(np.uint8), np.dtype(np.uint8))
    return Coded(module.shape, 8, read_groups, lambda: as_bytes.rows, codes.dtype)
